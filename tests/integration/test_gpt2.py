"""The fine-tuning example, on a tiny model with GPT-2's architecture and files."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from jaxguard.recording import read_run
from tests.gradients.helpers import assert_equal
from tests.integration.helpers import example

gpt2, finetune = example("gpt2"), example("finetune_gpt2")
WORDS = ["<end>", "one", "two", "three", "four", "five", "six"]
CONFIG = gpt2.Config(len(WORDS), 8, 16, 2, 1, 1e-5, 0)


@pytest.fixture
def command(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG._asdict() | {"model_type": "gpt2"}))
    params = {f"transformer.{name}": x for name, x in gpt2.random_params(CONFIG).items()}
    save_file(params, tmp_path / "model.safetensors")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<end>"},
        "pre_tokenizer": {"type": "Whitespace"},
    }
    Tokenizer.from_str(json.dumps(tokenizer)).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text.txt").write_text("one two\n\none two three four five six\n")
    return [str(tmp_path / "text.txt"), "--model", str(tmp_path), "--length=4", "--rate=0.02"]


def test_it_learns_and_resumes_in_the_middle_of_a_window(command, tmp_path, capsys):
    def run(folder, microbatches):
        options = [f"--folder={tmp_path / folder}", f"--microbatches={microbatches}"]
        return finetune.main(command + options)

    whole = run("whole", 48)
    printed = capsys.readouterr().out
    losses = [float(line.split()[3]) for line in printed.splitlines() if ": loss" in line]
    assert np.mean(losses[-8:]) < np.mean(losses[:8]) / 2
    assert "12 windows applied, 0 skipped\nchecks: no findings" in printed

    run("parts", 6)
    assert_equal(run("parts", 48), whole)
    assert "resuming after microbatch 6, 2 in a window" in capsys.readouterr().out
    reports = [read_run(tmp_path / "parts" / f"trace{n}.jsonl").report() for n in range(2)]
    kinds = [[finding.kind for finding in report.findings] for report in reports]
    assert kinds == [["open_window"], []]
    assert [report.totals.steps for report in reports] == [6, 42]


def test_no_position_sees_a_later_token():
    tokens = np.array([[1, 2, 3, 4], [1, 2, 6, 4]])
    logits = jax.jit(gpt2.logits, static_argnums=2)(gpt2.random_params(CONFIG), tokens, CONFIG)
    assert (logits[0] == logits[1]).all(axis=-1).tolist() == [True, True, False, False]


def test_long_lines_are_cut_without_losing_a_target(command):
    tokenizer = gpt2.load(command[2])[2]
    pieces = finetune.tokenized(["one two three four five"], tokenizer, 0, length=4)
    assert pieces == [[0, 1, 2, 3, 4], [4, 5, 0]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("text.txt", b" \n", "has no text"),
        ("text.txt", "one".encode("utf-16"), "as UTF-8 text"),
        ("config.json", b'{"model_type": "bert"}', "its model_type is 'bert'"),
    ],
)
def test_unusable_files_are_named(command, tmp_path, capsys, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit):
        finetune.main(command)
    assert message in capsys.readouterr().err
