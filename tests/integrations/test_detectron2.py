"""These need detectron2, which `make test-detectron2` installs from conda-forge."""

import pickle

import pytest
import torch

import sgg
from sgg.modeling.detectors.detectron import Detectron2

pytest.importorskip("detectron2")
from detectron2 import model_zoo
from detectron2.config import get_cfg
from detectron2.data import (
    DatasetCatalog,
    DatasetMapper,
    MetadataCatalog,
    build_detection_test_loader,
)
from detectron2.evaluation import inference_on_dataset
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances

from tests.modeling.detectors.helpers import (
    check_batch_independence,
    detect_objects,
    load_images,
    run_all_tasks,
)

SMALL = """
_BASE_: {base}
MODEL:
  DEVICE: cpu
  PIXEL_STD: [57.0, 57.0, 57.0]
  RESNETS: {{WIDTH_PER_GROUP: 2, STEM_OUT_CHANNELS: 4, RES2_OUT_CHANNELS: 8}}
  FPN: {{OUT_CHANNELS: 8}}
  RPN: {{POST_NMS_TOPK_TEST: 12}}
  ROI_HEADS: {{BATCH_SIZE_PER_IMAGE: 16, SCORE_THRESH_TEST: 0.0, NMS_THRESH_TEST: 1.0}}
  ROI_BOX_HEAD: {{FC_DIM: 16}}
"""


@pytest.fixture(
    params=[
        "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
        "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml",
    ]
)
def zoo_model(request, tmp_path):
    """A small random model for COCO, with a config and weights in the format of the model zoo."""
    config, weights = tmp_path / "small.yaml", tmp_path / "model_final.pkl"
    config.write_text(SMALL.format(base=model_zoo.get_config_file(request.param)))
    cfg = get_cfg()
    cfg.merge_from_file(str(config))
    torch.manual_seed(0)
    model = build_model(cfg).eval()
    for name, value in model.state_dict().items():
        if name.endswith("conv3.norm.weight"):  # or a random residual network overflows
            value *= 0.1
    weights.write_bytes(
        pickle.dumps({"model": {k: v.numpy() for k, v in model.state_dict().items()}})
    )
    return model, {"config": str(config), "weights": str(weights), "short_side": 96, "min_score": 0}


def test_detector_supports_all_tasks(cli, scenes, zoo_model, tmp_path):
    settings = zoo_model[1] | {"steps": 2, "max_detections": 6, "lr": 1e-5}
    run_all_tasks(cli, scenes, tmp_path, "detectron2", settings)


@torch.no_grad()
def test_detections_equal_detectron2(scenes, zoo_model):
    model, settings = zoo_model
    names = MetadataCatalog.get("coco_2017_train").thing_classes[::-1]
    detector = Detectron2.from_pretrained(sgg.Vocabulary(names, "x"), **settings, nms=1)
    graph = sgg.open_dataset(scenes).split("test")[0]
    actual, pixels = detect_objects(detector, graph), load_images(detector, graph).to_float()[0]
    expected = model([{"image": pixels.flip(0) * 255}])[0]["instances"]
    assert actual.labels[0] == 79 - expected.pred_classes[0]
    torch.testing.assert_close(actual.label_probs[0].max(), expected.scores[0])
    torch.testing.assert_close(actual.boxes[0] * 96, expected.pred_boxes.tensor[0])


def test_batch_equals_single_images(mixed, zoo_model):
    detector = Detectron2.from_pretrained(sgg.Vocabulary(["car", "dog"], "x"), **zoo_model[1])
    check_batch_independence(detector, mixed)


def test_checkpoint_with_user_classes_keeps_its_classifier(zoo_model, tmp_path):
    settings, vocabulary = zoo_model[1], sgg.Vocabulary(["bolt", "nut", "washer"], "x")
    expected = Detectron2.from_pretrained(vocabulary, **settings | {"weights": "none"}).network
    settings |= {"weights": str(tmp_path / "user.pth")}
    torch.save({"model": expected.state_dict()}, settings["weights"])
    actual = Detectron2.from_pretrained(vocabulary, **settings).network
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)

    other_vocabulary = sgg.Vocabulary(["nut", "bolt"], "x")
    with pytest.raises(sgg.InputError, match="Cannot match the 3 unnamed classes"):
        Detectron2.from_pretrained(other_vocabulary, **settings)
    Detectron2.from_pretrained(other_vocabulary, **settings, classes="reset")
    (names_path := tmp_path / "names.txt").write_text("bolt\nnut\nwasher\n")
    actual = Detectron2.from_pretrained(
        other_vocabulary, **settings, classes=str(names_path)
    ).network
    new, old = (network.roi_heads.box_predictor.cls_score.weight for network in (actual, expected))
    assert new.equal(old[[1, 0, 3]])


def test_checkpoint_of_another_config_is_rejected(zoo_model, tmp_path):
    model, settings = zoo_model
    weights = model.state_dict() | {"roi_heads.box_head.fc3.bias": torch.ones(1)}
    del weights[next(name for name in weights if name.endswith("running_var"))]
    torch.save(weights, path := tmp_path / "other.pth")
    with pytest.raises(sgg.InputError, match=r"Missing.*running_var.\nUnexpected.*fc3"):
        Detectron2.from_pretrained(sgg.Vocabulary("a", "x"), **settings | {"weights": str(path)})


def test_config_executes_no_code(tmp_path):
    (tmp_path / "c.yaml").write_text(f"VERSION: !!python/object/apply:open ['{tmp_path}/ran', w]")
    with pytest.raises(sgg.InputError, match="not a plain YAML"):
        Detectron2.from_pretrained(
            sgg.Vocabulary("a", "x"), config=str(tmp_path / "c.yaml"), weights="none"
        )
    assert not (tmp_path / "ran").exists()


def test_dataset_and_evaluator_work_in_detectron2_inference_loop(scenes):
    data = sgg.open_dataset(scenes)
    assert sgg.register_detectron2(data, "scenes") == ["scenes_train", "scenes_test"]
    assert MetadataCatalog.get("scenes_test").thing_classes == list(data.vocabulary.objects)
    records = {record["image_id"]: record for record in DatasetCatalog.get("scenes_test")}

    def predict_first_relation(batch):
        record = records[batch[0]["image_id"]]
        boxes, labels = zip(
            *((a["bbox"], a["category_id"]) for a in record["annotations"]), strict=True
        )
        instances = Instances(
            (224, 224),
            pred_boxes=Boxes(boxes),
            pred_classes=torch.tensor(labels),
            scores=torch.ones(4),
        )
        relations = torch.tensor(record["relations"][:1])
        return [
            {
                "instances": instances,
                "pairs": relations[:, :2],
                "predicates": relations[:, 2],
                "triplet_scores": [1],
            }
        ]

    mapper = DatasetMapper(is_train=False, augmentations=[], image_format="RGB")
    loader = build_detection_test_loader(list(records.values()), mapper=mapper)
    scores = inference_on_dataset(
        predict_first_relation, loader, sgg.Detectron2Evaluator(data, box_ap=True)
    )
    assert (scores["sgdet"]["R@50"], scores["sgdet"]["box-AP"]) == (50, pytest.approx(100))
