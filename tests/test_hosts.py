"""iOD and OCA: their arithmetic against loop versions, their inputs, and their stages."""

import json
import os
import pickle
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import main_ood
import oddspot
import predict
from datasets import staged
from datasets.benchmark import FolderConfig
from datasets.staged import COCO_IDS, COCO_NAMES, open_staged_benchmark, staged_classes
from datasets.vocabulary import (
    read_authors_guidance,
    read_class_vectors,
    read_tags,
    tags_of_captions,
)
from engine.build import build_host
from engine.checkpoint import load_ood_checkpoint
from engine.config.command import parse_ood
from engine.config.common import Machine
from engine.config.ood_presets import make_ood_config
from engine.ood import iod
from engine.ood.iod import IodHost, WarpStep, newest
from engine.ood.oca import OcaHost, OcaInputs
from engine.ood.stages import train_stages
from engine.run import Run
from engine.run_folder import locked
from engine.runtime import Runtime
from engine.trainer import Trainer
from evaluation.coco import ap50_by_class
from evaluation.staged import incremental_metrics
from evaluation.staged_tables import published_table
from models.iod import logit_distillation
from models.oca import FIRST_REGION, FIRST_TAG, region_losses, tag_loss
from scripts.programs_to_evaluate import programs
from tests.conftest import (
    ROOT,
    error_of,
    ood,
    read,
    same_weights,
    shared,
    stamps,
    weights_of,
)
from tests.ood_helpers import files_naming, skip_figures, without_figures  # noqa: F401
from tests.test_export import assert_loads_as, write
from tests.test_ood_models import batch_of
from util.batch import Step
from util.errors import UserError
from util.structures import Detections, Sample

FEW = ["--max-images=8", "--max-steps=2", "--batch-size=4", "--warmup=0"]
IOD, OCA = "scenes-6+4", "scenes-open-vocabulary"
CPU = Runtime(Machine(device="cpu", precision="fp32"))
COCO_CLASSES = staged_classes("coco-open-vocabulary")


def host(benchmark, **flags):
    torch.manual_seed(0)
    config, classes = make_ood_config({"benchmark": benchmark} | flags), staged_classes(benchmark)
    vectors = torch.randn(len(classes.names), 8) if "vocabulary" in benchmark else None
    return build_host(config, classes, vectors), config


def train(folder, benchmark, *flags):
    """Trains every stage as `main_ood.py` does, and evaluates none."""
    _, typed, machine = parse_ood(main_ood.get_parser(), ["--benchmark", benchmark, *FEW, *flags])
    run = Run(make_ood_config(typed), typed, None, Runtime(machine), folder)
    data = open_staged_benchmark(run.config.data)
    with locked(folder):
        return list(train_stages(run, (IodHost if benchmark == IOD else OcaHost)(run, data)))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, private_cache):
    output = tmp_path_factory.mktemp("hosts")
    ood("--benchmark", IOD, *FEW, "--warp-every=1", "--output", output / "iod")
    with pytest.MonkeyPatch.context() as patch:
        skip_figures(patch)
        ood("--benchmark", OCA, *FEW, "--output", output / "oca")
    return output


# The detector and the plug-in


@pytest.mark.parametrize("benchmark", ["voc-15+5", "coco-open-vocabulary"])
def test_the_papers_detector_is_r50_c4(benchmark):
    model, config = host(benchmark, region_samples=4, per_level=20)
    run = model.training_pass(batch_of(1))
    assert run.maps[0].shape[1:] == (1024, 4, 6) and run.pooled.shape[1:] == (1024, 14, 14)
    torch.testing.assert_close(run.features, model.backbone.body.layer4(run.pooled).mean((2, 3)))
    sides = (16 * 2 * model.rpn.cell_anchors[:, 2:]).prod(1).sqrt().round()
    assert sides.tolist() == [side for side in (32, 64, 128, 256, 512) for _ in range(3)]
    assert model.regressor(run.features).shape[1] == 4 and not config.sr_vae.cycle
    assert (model.plugin.structure.psi.out_channels, model.plugin.recurrent.theta.in_features) == (
        1024,
        2048,
    )


def test_the_papers_schedules():
    def steps(benchmark):
        config = make_ood_config({"benchmark": benchmark})
        return [(s.steps, s.lr) for s in map(config.schedule, (1, 2, 3))]

    assert steps("voc-10+10") == [(18000, 0.005), (18000, 0.005), (5000, 1e-4)]
    assert steps("voc-15+5")[1:] == [(2000, 0.005), (10000, 1e-4)]
    assert steps("voc-19+1")[1:] == [(2000, 0.005), (3000, 1e-4)]
    assert steps("coco-open-vocabulary") == [(90000, 0.02)] * 3
    assert COCO_CLASSES.task_sizes == (48, 17, 15)
    assert staged_classes("voc-10+10").names[10::5] == ("diningtable", "pottedplant")


@pytest.mark.parametrize("benchmark", [IOD, OCA])
def test_the_plug_in_changes_no_starting_weight_and_takes_outliers_too(benchmark):
    plain, model = host(benchmark, method="plain")[0], host(benchmark, cycle=True)[0]
    assert all(torch.equal(x, model.state_dict()[k]) for k, x in plain.state_dict().items())
    added = model(batch_of(2, 0)).keys() - plain(batch_of(2, 0)).keys()
    assert {"augmented_class", "kl", "cycle", "uncertainty"} <= added


def test_the_manuals_plug_in_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plug_in.md").read_text(), re.S)
    exec(code, names := {})
    for part in (names["structure"].psi, names["recurrent"].theta):
        assert part.weight.grad.any()


# iOD


def test_logit_distillation_by_hand():
    student, teacher = 5 * torch.randn(2, 7, 4)
    p, q = (student / 6).softmax(1), (teacher / 6).softmax(1)
    terms = [max(0, q[r, c] * (q[r, c] / p[r, c]).log()) for r in range(7) for c in range(4)]
    assert logit_distillation(student, teacher).item() == pytest.approx(
        36 * float(sum(terms)) / 7, rel=1e-4
    )


def test_stage_2_weighs_its_losses_and_later_classes_are_masked():
    model, _ = host(IOD, method="plain")
    assert model.probabilities(model.classify(torch.randn(3, 128)))[:, 6:].max() == 0

    def losses():
        torch.manual_seed(0)
        return {name: value.item() for name, value in model(batch_of(2)).items()}

    model.set_stage(2)
    alone = losses()
    model.keep_teacher()
    expected = alone | {name: 0.8 * alone[name] for name in ("class", "box")}
    distilled = dict.fromkeys(["distil_maps", "distil_logits", "distil_boxes"], 0)
    assert losses() == pytest.approx(expected | distilled, abs=1e-6)
    for weights in model.parameters():
        weights.data += 0.01 * torch.randn_like(weights)
    assert all(losses()[name] > 0 for name in distilled)


def test_task_steps_leave_the_warp_layer_and_warp_steps_move_it_alone():
    model, config = host(IOD, warp_every=2, stored_images=2, second_warmup=0)
    samples = open_staged_benchmark(FolderConfig(benchmark=IOD, max_images=12)).train(2)
    model.set_stage(2)
    stores = WarpStep(model, samples, [], config, CPU)

    def moved(work):
        before = {name: weights.clone() for name, weights in model.named_parameters()}
        work()
        return {n for n, weights in model.named_parameters() if not torch.equal(weights, before[n])}

    task = Trainer(model, config.train_second, CPU, stores)
    changed = moved(lambda: task.step([batch_of(2)], Step(0, samples=samples)))
    assert "head.2.conv2.weight" in changed and "head.2.conv3.weight" not in changed
    assert moved(lambda: stores([], Step(1, samples=samples))) == {"head.2.conv3.weight"}
    assert max(map(len, stores.queues)) == 2
    assert all(label in s.labels for label, queue in enumerate(stores.queues) for s in queue)
    assert newest(torch.tensor([0, 1, 0, 0, 1]), 2).tolist() == [False, True, True, True, True]


def test_each_stage_sees_only_its_labels(tmp_path, monkeypatch):
    seen, fit = [], iod.fit

    def spy(model, samples, *rest, **options):
        seen.append(samples)
        return fit(model, samples, *rest, **options)

    monkeypatch.setattr(iod, "fit", spy)
    train(tmp_path, IOD, "--rehearsal=store", "--max-steps=1")
    old, new, both = ({int(n) for s in samples for n in s.labels} for samples in seen)
    assert max(old) < 6 <= min(new) and both & old and both & new
    assert all(s.labels.max() < 6 or s.labels.min() >= 6 for s in seen[2])  # as they were stored


def test_map75_is_stricter():
    classes, box = staged_classes(IOD), np.array([[0.0, 0, 100, 100]])
    samples = [Sample("a", ROOT, (200, 200)).with_objects(box.repeat(2, 0), np.array([0, 7]))]
    boxes = np.vstack([box, box * (1, 1, 0.7, 1)])
    metrics = incremental_metrics(
        samples, [Detections(boxes, np.ones(2), np.array([0, 7]), classes)], classes
    )
    assert [metrics[name] for name in ("map50", "map75", "map75_old", "map75_new")] == [
        100,
        50,
        100,
        0,
    ]


# OCA


def test_region_and_tag_losses_by_hand():
    s, c = F.normalize(torch.randn(2, 5, 8), dim=2)

    def relation(x, i, j):
        return x[i] @ x[j] / sum(abs(x[i] @ row) for row in x)

    irm = sum((relation(s, i, j) - relation(c, i, j)) ** 2 for i in range(5) for j in range(5))
    torch.testing.assert_close(region_losses(3 * s, c), ((s - c).abs().mean(), irm))
    logits, tags = torch.randn(3, 4), [2, 0, 3]
    each = [
        -sum(F.logsigmoid(x if k == tag else -x) for k, x in enumerate(row))
        for row, tag in zip(logits, tags, strict=True)
    ]
    found = tag_loss(logits, torch.tensor(tags), torch.tensor([0, 0, 1]), 2)
    assert found.item() == pytest.approx(float((each[0] + each[1]) / 2 + each[2]) / 2, rel=1e-5)


def test_only_base_logits_learn_from_boxes_and_logits_follow_their_vectors():
    model, features = host(OCA)[0], torch.randn(2, 128)
    logits = model.classify(features).detach().requires_grad_()
    cosines = F.cosine_similarity(model.projection(features)[:, None], model.vectors, dim=2)
    torch.testing.assert_close(logits[:, :-1], 50 * cosines, atol=1e-4, rtol=0)
    loss = model.class_loss(logits, torch.tensor([3, model.classes]))
    assert loss.item() == pytest.approx((F.softplus(logits[:, :8]).sum() - logits[0, 3]).item() / 2)
    assert not torch.autograd.grad(loss, logits)[0][:, 8:].any()
    model.use_vocabulary(model.vectors[[5, 1, 10]])
    torch.testing.assert_close(model.classify(features)[:, :-1], logits[:, [5, 1, 10]])


def test_regions_and_tags_are_no_boxes_and_captions_train_no_rpn():
    model, batch = host(OCA, method="plain")[0], batch_of(3)
    model.region_embeddings = torch.randn(1, 8)
    model.set_stage(3)
    batch.targets.labels[0, 1:] = torch.tensor([FIRST_TAG + 9, FIRST_REGION])
    assert set(model(batch._replace(tagged=True))) == {"pis", "rkd_l1", "rkd_irm"}
    losses = []
    for shift in (0, 9):
        batch.targets.boxes[0, 1:] += shift
        torch.manual_seed(0)
        losses.append(model(batch))
    assert [name for name in losses[0] if losses[0][name] != losses[1][name]] == ["rkd_l1"]


def test_w_d_learns_in_stage_2_and_stays_in_stage_3(runs):
    first, second, third = (weights_of(runs / "oca" / name) for name in ("stage1", "stage2", ""))
    for name in ("projection.weight", "projection.bias"):
        assert not torch.equal(first[name], second[name]) and torch.equal(second[name], third[name])
    assert not torch.equal(second["transfer.0.weight"], third["transfer.0.weight"])


def test_no_novel_box_reaches_training(small_clip, tmp_path, monkeypatch):
    flags = [f"--encoder={small_clip}", "--max-steps=1"]
    train(tmp_path / "true", OCA, *flags)
    read_scenes = staged.read_scenes

    def moved(*arguments):
        samples = read_scenes(*arguments)
        assert any((s.labels >= 8).any() for s in samples)
        return [replace(s, boxes=s.boxes + 7 * (s.labels[:, None] >= 8)) for s in samples]

    monkeypatch.setattr(staged, "read_scenes", moved)
    train(tmp_path / "moved", OCA, *flags)
    assert same_weights(tmp_path / "true", tmp_path / "moved")


def test_a_detector_of_another_benchmark_is_no_stage_1(ood_runs, tmp_path, capsys):
    flags = ["--benchmark", OCA, "--checkpoint", ood_runs / "plain", "--output", tmp_path]
    assert f"{OCA} is needed" in error_of(capsys, main_ood.main, *flags)


def test_ap50_is_pycocotools_with_crowds():
    rng, samples, found, truth, results = np.random.default_rng(0), [], [], [], []
    for image in range(30):
        xywh, labels, crowds = (
            rng.uniform(10, 60, (6, 4)),
            rng.integers(3, size=6),
            rng.random(6) < 0.3,
        )
        near = xywh.repeat(3, 0) + rng.normal(0, 3, (18, 4)) * (1, 1, 0, 0)
        near[::3, 2:] /= 2
        scores, guesses = rng.random(18), labels.repeat(3)
        boxes, guessed = (np.hstack([x[:, :2], x[:, :2] + x[:, 2:]]) for x in (xywh, near))
        samples.append(Sample(str(image), ROOT, (200, 200), boxes, labels, crowds))
        found.append(Detections(guessed, scores, guesses, COCO_CLASSES))
        for box, label, crowd in zip(xywh.tolist(), labels.tolist(), crowds.tolist(), strict=True):
            truth.append(
                {
                    "id": len(truth) + 1,
                    "image_id": image,
                    "category_id": label,
                    "bbox": box,
                    "area": 1,
                    "iscrowd": crowd,
                }
            )
        for box, label, score in zip(near.tolist(), guesses.tolist(), scores, strict=True):
            results.append({"image_id": image, "category_id": label, "bbox": box, "score": score})
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": n} for n in range(30)],
        "annotations": truth,
        "categories": [{"id": n} for n in range(3)],
    }
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluator.evaluate(), evaluator.accumulate()
    expected = 100 * evaluator.eval["precision"][0, :, :, 0, -1].mean(0)
    assert list(ap50_by_class(samples, found).values()) == pytest.approx(expected)


# OCA's inputs


def test_captions_and_tag_files(tmp_path):
    samples = [Sample(f"{n:012d}", ROOT, (9, 9)) for n in (1, 2)]
    texts = {1: "A Teddy  Bear on the sofa, scattered", 2: "a hot dog", 3: "a cat"}
    captions = {"annotations": [{"image_id": n, "caption": text} for n, text in texts.items()]}
    (tmp_path / "captions.json").write_text(json.dumps(captions))
    (tmp_path / "tags.json").write_text(
        '{"1": ["Sofa", "teddy bear"], "000000000002.jpg": ["hot dog"]}'
    )
    for reader, file in ((tags_of_captions, "captions.json"), (read_tags, "tags.json")):
        tags = reader(tmp_path / file, samples, COCO_CLASSES)
        assert [set(map(COCO_CLASSES.name, labels)) for labels in tags.values()] == [
            {"teddy bear", "couch"},
            {"hot dog"},
        ]


def test_the_authors_class_vectors_are_matched_by_name():
    content = read(shared("data/mini/coco/annotations/instances_val2017.json"))
    assert sorted((c["id"], c["name"]) for c in content["categories"]) == [
        *zip(COCO_IDS, COCO_NAMES, strict=True)
    ]
    path = shared("data/clip_class_vectors/coco80.npy")
    assert np.array_equal(
        read_class_vectors(path, ["Cat", "person"]).vectors, np.load(path)[[15, 0]]
    )


class Runs:
    def __reduce__(self):
        return os.mkdir, (os.environ["ODDSPOT_CACHE"] + "/ran",)


def write_regions(folder, image_id, regions=None):
    box = np.array([1, 2, 30, 40], np.float32)
    files = {
        "classagnostic_distilfeats": regions
        or [(box + n, torch.randn(1, 512).half()) for n in range(5)],
        "class_specific": {
            17: ([box, box + 1], [np.float32(0.5), 0.96]),
            18: ([box], [0.9]),
            1: ([], []),
        },
    }
    for name, content in files.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / f"{image_id}.pkl").write_bytes(pickle.dumps(content))


def test_the_authors_pickles_are_read_and_run_no_code(tmp_path):
    sample = Sample("a", ROOT, (64, 48))
    write_regions(tmp_path, "a")
    regions, embeddings, boxes, tags = read_authors_guidance(tmp_path, sample, COCO_CLASSES)
    assert (regions.shape, embeddings.shape, boxes.tolist()) == ((5, 4), (5, 512), [[2, 3, 31, 41]])
    assert COCO_CLASSES.name(tags.item()) == "cat"
    for content in ([Runs()], [np.array([None])]):
        write_regions(tmp_path, "a", content)
        with pytest.raises(UserError, match="a.pkl is not one of OCA's region files"):
            read_authors_guidance(tmp_path, sample, COCO_CLASSES)
    assert not os.path.exists(os.environ["ODDSPOT_CACHE"] + "/ran")  # noqa: PTH110


@pytest.fixture(scope="module")
def small_clip(tmp_path_factory):
    """Random weights, and a token for each letter."""
    import transformers

    folder = tmp_path_factory.mktemp("clip")
    letters = [*"abcdefghijklmnopqrstuvwxyz"]
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({word: n for n, word in enumerate(words)}, [])
    size = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = size | {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53}
    vision = size | {"image_size": 32, "patch_size": 16}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=12)
    transformers.CLIPModel(config).save_pretrained(folder)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.CLIPProcessor(images, tokenizer)
    processor.save_pretrained(folder)
    return folder


def test_every_stage_with_clip_and_captions_and_then_any_names(
    downloads, small_clip, tmp_path, capsys
):
    for file in downloads.glob("coco/annotations/*"):  # a dog is novel, and a horse is base
        file.write_text(file.read_text().replace('"dog"', '"horse"'))
    captions = {"annotations": [{"image_id": n, "caption": "A cat."} for n in range(100, 108)]}
    (downloads / "coco/annotations/captions_train2017.json").write_text(json.dumps(captions))
    flags = [
        "--benchmark=coco-open-vocabulary",
        "--data",
        downloads,
        "--preset=tiny",
        *FEW,
        "--max-steps=1",
        "--short-side=48",
    ]
    ood(*flags, "--encoder", small_clip, "--output", run := tmp_path / "run")
    assert read(run / "metrics.json")["stage"] == 3 and not read(run / "metrics.json")["published"]
    assert not files_naming(run, small_clip.parent)
    image = downloads / "coco/val2017/000000000001.jpg"
    predict.main(
        [
            *map(
                str,
                [
                    "--checkpoint",
                    run,
                    "--names=cat, tin opener,",
                    "--output",
                    tmp_path / "found",
                    image,
                ],
            )
        ]
    )
    detector = oddspot.load(run, names=["tin opener", "Cat"], min_score=0)
    assert detector.names == ("tin opener", "Cat") and set(detector(image).names) <= {
        *detector.names
    }
    torch.testing.assert_close(
        detector.model.vectors[1], weights_of(run)["vectors"][COCO_CLASSES.label("cat", "")]
    )

    other = ["--class-vectors", run / "class_vectors.npz", "--output", tmp_path / "other"]
    assert "but the regions' encoder is examples" in error_of(
        capsys, main_ood.main, *flags, *other, "--encoder=examples"
    )
    settings = {"class_vectors": str(run / "class_vectors.npz"), "encoder": str(small_clip)}
    config = make_ood_config({"benchmark": OCA, "max_images": 8} | settings)
    inputs = SimpleNamespace(
        config=config.vocabulary, benchmark=SimpleNamespace(classes=COCO_CLASSES)
    )
    assert OcaInputs._class_vectors(inputs).encoder == str(small_clip)
    np.save(
        tmp_path / "vectors.npy", np.random.default_rng(0).normal(size=(80, 512)).astype(np.float16)
    )
    for number in range(100, 107):
        write_regions(tmp_path / "props", f"{number:012d}")
    ood(
        *flags,
        "--class-vectors",
        tmp_path / "vectors.npy",
        "--regions",
        tmp_path / "props",
        "--output",
        tmp_path / "authors",
    )
    assert read(tmp_path / "authors/metrics.json")["stage"] == 3


# Runs


def test_finished_runs_are_left_alone_and_tabulated(runs, capsys):
    before = stamps(runs / "iod")
    ood("--benchmark", IOD, *FEW, "--warp-every=1", "--output", runs / "iod")
    assert stamps(runs / "iod") == before and "| stage 2 " in capsys.readouterr().out
    assert programs(["--output", str(runs)]) == ["ood"]
    ood("--eval", "--output", runs)
    printed = capsys.readouterr().out
    assert "mAP75 old" in printed and "AP novel" in printed and "published)" not in printed
    record = read(runs / "iod/metrics.json") | {
        "published": True,
        "benchmark": "voc-15+5",
        "map50": 1.0,
    }
    table = published_table({"voc-15+5/plain": [record]})
    assert table[-2][:3] == ["iOD + SR-VAE (published)", "69.6", "70.4"] and table[-1][:3] == [
        "plain",
        "-",
        "1.0",
    ]


def test_a_stage_1_folder_starts_the_later_stages(runs, tmp_path, capsys):
    moved = shutil.copytree(runs / "iod/stage1", tmp_path / "moved")
    store = load_ood_checkpoint(moved).exemplars
    assert store and all(s.path.parent == moved / "exemplars" and s.path.exists() for s in store)
    ood("--checkpoint", moved, "--output", tmp_path / "same")
    assert same_weights(runs / "iod", tmp_path / "same")
    assert "no stage is left" in error_of(
        capsys, main_ood.main, "--checkpoint", runs / "iod", "--output", tmp_path / "x"
    )


@pytest.mark.parametrize(("name", "flags"), [("iod", [IOD, "--warp-every=1"]), ("oca", [OCA])])
def test_stopped_after_every_step_it_ends_as_an_unbroken_run(
    runs, tmp_path, monkeypatch, name, flags
):
    step, done = Trainer.step, []

    def once(self, *arguments):
        if done:
            raise KeyboardInterrupt
        done.append(1)
        return step(self, *arguments)

    monkeypatch.setattr(Trainer, "step", once)
    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, *flags, "--save-every=0", "--log-every=1")
        assert not (tmp_path / "checkpoint.pt").exists()
        assert not files_naming(tmp_path, os.environ["ODDSPOT_CACHE"])
        done.clear()
    train(tmp_path, *flags, "--save-every=0", "--log-every=1")
    assert same_weights(runs / name, tmp_path)


def test_oca_exports(runs, tmp_path):
    write(runs / "oca", tmp_path / "model.onnx")
    assert_loads_as(tmp_path / "model.onnx", runs / "oca", (131, 75))


def test_iods_output_layers_export():
    """The rest of its graph is OCA's, and takes most of an export's time."""

    class OutputLayers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = host(IOD)[0]

        def forward(self, features):
            model = self.model
            return model.probabilities(model.classify(features)), model.deltas(features)

    layers, rows = OutputLayers().eval(), ({0: torch.export.Dim.DYNAMIC},)
    program = torch.onnx.export(layers, (torch.randn(3, 128),), dynamic_shapes=rows, verbose=False)
    features = torch.randn(5, 128)
    torch.testing.assert_close(tuple(program(features)), layers(features))
