"""Published VG150 conventions and results."""

import csv
from collections.abc import Collection
from importlib.resources import files
from typing import NamedTuple

from sgg.data_prep.errors import InputError
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary

# The predicate groups of PySGG's Visual Genome config, which SGTR also uses.
VG150_GROUPS = {
    "head": "behind,has,in,near,of,on,wearing",
    "body": "above,and,at,attached to,belonging to,carrying,for,hanging from,holding,in front of,"
    "looking at,over,parked on,riding,sitting on,standing on,under,walking on,watching,wears,with",
    "tail": "across,against,along,between,covered in,covering,eating,flying in,from,growing on,"
    "laying on,lying on,made of,mounted on,on back of,painted on,part of,playing,says,to,using,"
    "walking in",
}
VG150_GROUP_BY_PREDICATE = {
    name: group for group, names in VG150_GROUPS.items() for name in names.split(",")
}
_VG150_OBJECTS = (
    "airplane animal arm bag banana basket beach bear bed bench bike bird board boat book boot "
    "bottle bowl box boy branch building bus cabinet cap car cat chair child clock coat counter "
    "cow cup curtain desk dog door drawer ear elephant engine eye face fence finger flag flower "
    "food fork fruit giraffe girl glass glove guy hair hand handle hat head helmet hill horse "
    "house jacket jean kid kite lady lamp laptop leaf leg letter light logo man men motorcycle "
    "mountain mouth neck nose number orange pant paper paw people person phone pillow pizza plane "
    "plant plate player pole post pot racket railing rock roof room screen seat sheep shelf shirt "
    "shoe short sidewalk sign sink skateboard ski skier sneaker snow sock stand street surfboard "
    "table tail tie tile tire toilet towel tower track train tree truck trunk umbrella vase "
    "vegetable vehicle wave wheel window windshield wing wire woman zebra"
)
VG150_VOCABULARY = Vocabulary(
    tuple(_VG150_OBJECTS.split()), tuple(sorted(VG150_GROUP_BY_PREDICATE))
)


def is_vg150(vocabulary: Vocabulary) -> bool:
    return set(vocabulary.predicates) == VG150_GROUP_BY_PREDICATE.keys()


def get_published_vocabulary(vocabulary: Vocabulary) -> Vocabulary:
    """Return the class order of files without names: alphabetical for VG150, else unchanged."""
    if is_vg150(vocabulary) and len(vocabulary.objects) == 150:
        return Vocabulary(tuple(sorted(vocabulary.objects)), tuple(sorted(vocabulary.predicates)))
    return vocabulary


class PublishedResult(NamedTuple):
    name: str
    source: str
    metrics: dict[Task, dict[str, float]]


def load_published_results(models: Collection[str], strict: bool = True) -> list[PublishedResult]:
    """Return the published VG150 results of `models`, which may include "all".

    With `strict`, raise `InputError` for a model that has none.
    """
    lines = files("sgg.evaluation").joinpath("published.csv").read_text("utf-8").splitlines()
    rows, results = list(csv.DictReader(lines)), dict[str, PublishedResult]()
    known_models = dict.fromkeys(["all", *(name for row in rows for name in row["model"].split())])
    for name in models if strict else ():
        if name not in known_models:
            raise InputError(f"No published result for {name!r}. Use: {', '.join(known_models)}.")
    for row in rows:
        if not {"all", *row["model"].split()}.isdisjoint(models):
            name = row["name"]
            result = results.setdefault(name, PublishedResult(name, row["source"], {}))
            result.metrics[Task(row["task"])] = {
                key: float(value) / 100 for key, value in row.items() if "@" in key and value
            }
    return list(results.values())
