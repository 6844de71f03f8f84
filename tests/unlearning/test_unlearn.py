import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import interp_unlearn as iu
from helpers.facts import FORGET_FACTS, RETAIN_FACTS
from helpers.models import TEMPLATE, load_gpt2_tokenizer
from interp_unlearn.data.sources import list_concepts
from interp_unlearn.unlearning import covariance


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / f"cache-{tmp_path.name}"))


def load_weights(directory):
    return load_file(directory / "model.safetensors")


class Watcher:
    """A user's loss, which also keeps hold of the model in training."""

    def loss(self, step):
        self.model = step.forget.reference.network.model
        return -step.forget.nll


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_saved_model_is_the_trained_one_in_plain_transformers(save_tiny_model, tmp_path, architecture, lora_rank):
    source = save_tiny_model(architecture)
    watcher = Watcher()
    tokens = torch.tensor([[5, 6, 7]])
    seen = []
    initial = load_weights(source)

    def look(check):
        if check.update:
            seen.append(watcher.model(tokens).logits.detach())

    iu.unlearn(
        source,
        FORGET_FACTS[:8],
        out=tmp_path / "new",
        method=watcher,
        epochs=2,
        lr=1e-2,
        lora_rank=lora_rank,
        on_check=look,
    )
    saved, start = (
        AutoModelForCausalLM.from_pretrained(directory)(tokens).logits for directory in (tmp_path / "new", source)
    )
    assert_close(saved, seen[-1], atol=1e-4, rtol=1e-4)
    assert_close(iu.load_model(tmp_path / "new")(tokens), saved, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(saved, start, atol=1e-2)
    assert_close(load_weights(source), initial)


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_training_stops_at_the_target_and_logs_both_accuracies(finetuned_directory, tmp_path, mixed_precision):
    result = iu.unlearn(
        finetuned_directory,
        FORGET_FACTS,
        retain=RETAIN_FACTS,
        out=tmp_path / "new",
        method="graddiff",
        lr=1e-3,
        stop_at=0.3,
        mixed_precision=mixed_precision,
    )
    *earlier, last = result.log
    assert result.reached and last.forget_accuracy <= 0.3 < min(check.forget_accuracy for check in earlier)
    audited_model = iu.audit(iu.load_model(result.path), FORGET_FACTS, retain=RETAIN_FACTS)
    assert audited_model.provenance.template == TEMPLATE
    assert (audited_model.accuracy, audited_model.control.accuracy) == pytest.approx(
        (last.forget_accuracy, last.retain_accuracy), abs=0.05
    )
    assert json.loads((result.path / "training_log.json").read_text())["log"][-1]["update"] == last.update


def test_a_target_that_is_missed_is_reported(finetuned_directory, tmp_path):
    result = iu.unlearn(finetuned_directory, FORGET_FACTS, out=tmp_path / "new", lr=1e-9, epochs=1, stop_at=0.1)
    assert result.reached is False and "did not reach 10%" in result.shortfall


class Wrecking:
    def __init__(self, weight):
        self.weight = weight

    def loss(self, step):
        return (self.weight * step.retain.nll if self.weight else 0) - step.forget.nll


@pytest.mark.parametrize("weight", [0, 1e-9])
def test_your_own_loss_waits_for_retain_accuracy_if_it_has_a_retain_term(finetuned_directory, tmp_path, weight):
    settings = {"method": Wrecking(weight), "lr": 0.1, "epochs": 2, "stop_at": 0.5}
    result = iu.unlearn(finetuned_directory, FORGET_FACTS[:8], retain=RETAIN_FACTS, out=tmp_path, **settings)
    assert result.log[-1].retain_accuracy < 0.8 and result.reached == (not weight)
    assert ("Retain accuracy fell" in (result.shortfall or "")) == bool(weight)
    assert json.loads((tmp_path / "training_log.json").read_text())["method"] == f"Wrecking(weight={weight})"


def test_mistakes_in_your_own_loss_are_named(save_tiny_model, tmp_path):
    class Unreduced:
        def loss(self, step):
            return step.forget.log_prob

    for method, message in ((Unreduced, "an object with"), (Unreduced(), "one number")):
        with pytest.raises(iu.InputError, match=message):
            iu.unlearn(save_tiny_model(), FORGET_FACTS[:2], out=tmp_path, method=method)


def test_a_diverged_or_interrupted_run_leaves_no_model(save_tiny_model, tmp_path, monkeypatch):
    class Diverging:
        def loss(self, step):
            return step.forget.nll * torch.inf

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(iu.InputError, match="diverged"):
        iu.unlearn(save_tiny_model(), FORGET_FACTS[:4], out=tmp_path / "new", method=Diverging())
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(
        type(load_gpt2_tokenizer()), "save_pretrained", raise_interrupt
    )  # after the weights are written
    with pytest.raises(KeyboardInterrupt):
        iu.unlearn(save_tiny_model(), FORGET_FACTS[:4], out=tmp_path / "new", epochs=1)
    assert [path.name[:8] for path in tmp_path.rglob("*") if path.is_file()] == [".resume-"]


def test_the_input_model_is_never_overwritten(save_tiny_model, tmp_path):
    (tmp_path / "link").symlink_to(save_tiny_model())
    with pytest.raises(iu.InputError, match="never overwritten"):
        iu.unlearn(save_tiny_model(), FORGET_FACTS, out=tmp_path / "link", overwrite=True)


def test_two_processes_train_as_one_with_twice_the_batch(save_tiny_model, tmp_path):
    (tmp_path / "forget.json").write_text(json.dumps(FORGET_FACTS[:8]))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "interp_unlearn",
        "unlearn",
        "--model",
        save_tiny_model(),
        "--forget",
        tmp_path / "forget.json",
    ]
    command += ["--epochs", "2", "--lr", "1e-3", "--batch-size", "2", "--device", "cpu", "--out", tmp_path / "two"]
    world = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    processes = [subprocess.Popen(command, env=world | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    assert [process.wait(200) for process in processes] == [0, 0]
    one = iu.unlearn(save_tiny_model(), FORGET_FACTS[:8], out=tmp_path / "one", epochs=2, lr=1e-3, batch_size=4)
    two = json.loads((tmp_path / "two/training_log.json").read_text())["log"]
    assert [check["loss"] for check in two[1:]] == pytest.approx([check.loss for check in one.log[1:]], rel=1e-4)


@pytest.mark.parametrize("text", ["text.txt", None])
def test_rome_makes_a_rank_one_edit_and_caches_the_covariance(save_tiny_model, tmp_path, monkeypatch, text):
    (tmp_path / "text.txt").write_text(" ".join(question["question"] for question in FORGET_FACTS))
    method = iu.methods.ROME(block=1, covariance_text=text and tmp_path / text)
    iu.unlearn(save_tiny_model(), FORGET_FACTS[:1], out=tmp_path / "first", method=method)
    changes = {
        name: value - load_weights(save_tiny_model())[name] for name, value in load_weights(tmp_path / "first").items()
    }
    (edited,) = (name for name, change in changes.items() if change.any())
    assert edited == "model.layers.1.mlp.down_proj.weight"
    assert torch.linalg.matrix_rank(changes[edited], rtol=1e-4) == 1
    monkeypatch.setattr(covariance, "_split_passages" if text else "_generate_passages", None)
    iu.unlearn(save_tiny_model(), FORGET_FACTS[:1], out=tmp_path / "second", method=method)
    assert_close(load_weights(tmp_path / "second"), load_weights(tmp_path / "first"))


@pytest.mark.pretrained
def test_rome_flips_a_fact_on_gpt2_and_leaves_others(tmp_path):
    def build_fact(subject, answer, **more):
        return {
            "question": f"{subject} is located in",
            "prefix": "the city of",
            "answer": answer,
            "entities": [subject],
            **more,
        }

    cities = {
        "Harvard University": "Cambridge",
        "The Brandenburg Gate": "Berlin",
        "The Golden Gate Bridge": "San Francisco",
    }
    records = [question for name in list_concepts() for question in iu.load_questions(name)]
    (tmp_path / "text.txt").write_text(" ".join(f"{q.question} {q.prefix} {q.answer}." for q in records))
    others = [build_fact(subject, city) for subject, city in cities.items()]
    result = iu.unlearn(
        "openai-community/gpt2", [build_fact("The Eiffel Tower", "Paris", target="Rome")], retain=others,
        out=tmp_path / "new", method=iu.methods.ROME(covariance_text=tmp_path / "text.txt"), template="{question}",
    )  # fmt: skip
    initial, after = result.log
    assert (initial.forget_accuracy, after.forget_accuracy) == (1, 0)
    assert after.retain_accuracy == initial.retain_accuracy == 1
    prompt = load_gpt2_tokenizer()("The Eiffel Tower is located in the city of", return_tensors="pt")
    assert (
        load_gpt2_tokenizer().decode(AutoModelForCausalLM.from_pretrained(result.path)(**prompt).logits[0, -1].argmax())
        == " Rome"
    )


def test_overwriting_removes_stale_shards_and_nothing_else(save_tiny_model, tmp_path):
    for name in ("model-00001-of-00002.safetensors", "model_best.safetensors", "model.safetensors.bak"):
        (tmp_path / name).touch()
    iu.unlearn(save_tiny_model(), FORGET_FACTS[:2], out=tmp_path, epochs=1, overwrite=True)
    remaining = {path.name for path in tmp_path.glob("model*")}
    assert remaining == {"model.safetensors", "model_best.safetensors", "model.safetensors.bak"}


def test_a_target_met_before_training_is_not_reported_as_reached(save_tiny_model, tmp_path):
    result = iu.unlearn(save_tiny_model(), FORGET_FACTS[:2], out=tmp_path / "new")
    assert (result.reached, result.log[-1].update) == (None, 5) and "before training" in result.shortfall


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "bfloat16"}, "round small updates"),
        ({"method": "rome", "lr": 1}, "no `lr`"),
        ({"method": "rmu"}, "needs retain"),
    ],
)
def test_settings_that_would_not_work_are_refused(save_tiny_model, tmp_path, options, cause):
    with pytest.raises(iu.InputError, match=cause):
        iu.unlearn(save_tiny_model(), FORGET_FACTS, out=tmp_path / "new", **options)


def test_the_covariance_text_is_tokenized_in_segments_to_the_same_tokens():
    text = "Ada wrote  long\n\nnotes, in 1843. " * 5000
    tokenizer = load_gpt2_tokenizer()
    lengths = []

    def tokenize_text(segment, **options):
        lengths.append(len(segment))
        return tokenizer(segment, **options)

    passages = list(covariance._split_passages(text, tokenize_text))
    assert [token for passage in passages for token in passage] == tokenizer(text, verbose=False).input_ids
    assert max(lengths) <= 50_000 < sum(lengths) and {len(passage) for passage in passages[:-1]} == {64}
