"""Helpers that write small sources, import them, and list a dataset's relations by name."""

import json

from sgg.data_prep.importers import ImportOptions, import_dataset


def write_files(directory, files):
    """Write each file: a string verbatim, and any other value as JSON."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (directory / name).write_bytes(text.encode())
    return directory


def import_source(format, source, **options):
    return import_dataset(format, source, ImportOptions(**options))


def describe_relations(data, split):
    """Each image's relations, as (subject, its box, predicate, object, its box)."""
    names = data.vocabulary

    def describe_object(graph, box):
        return names.objects[graph.labels[box]], graph.boxes[box].tolist()

    return {
        g.id: [
            (*describe_object(g, s), names.predicates[p], *describe_object(g, o))
            for s, o, p in g.relations
        ]
        for g in data.split(split)
    }
