"""Reading a pasted `vllm serve` command."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.engine.parse import parse_command
from autotune.engine.shell import split_words
from autotune.errors import InputError


def parsed(text, folder=Path()):
    return parse_command(text, folder)[0]


def refusal(command, folder=Path()):
    with pytest.raises(InputError) as caught:
        parse_command(command, folder)
    return str(caught.value)


@pytest.mark.parametrize(
    ("written", "name", "value"),
    [
        ("--max-num-seqs 8", "max-num-seqs", 8),
        ("--max_num_seqs=8", "max-num-seqs", 8),
        ("--max-num-seqs 4 --max-num-seqs 8", "max-num-seqs", 8),
        ("-tp 2", "tensor-parallel-size", 2),
        ("-n 2", "nnodes", 2),
        ("-O3", "optimization-level", 3),
        ("-O=3", "optimization-level", 3),
        ("-cc.cudagraph_mode=NONE", "compilation-config.cudagraph_mode", "NONE"),
        ("--limit_mm_per_prompt.image 0", "limit-mm-per-prompt.image", 0),
        ("--max-model-len -1", "max-model-len", -1),
        ("--enable-prefix-caching", "enable-prefix-caching", True),
        ("--no-enable-prefix-caching", "enable-prefix-caching", False),
        ("""--hf-overrides '{"a": "b=c; d"}'""", "hf-overrides", '{"a": "b=c; d"}'),
    ],
)
def test_a_flag_is_understood_and_keeps_its_spelling(written, name, value):
    command = parsed(f"vllm serve m {written}")
    assert command.get(name) == value
    assert command.argv == ["vllm", "serve", "m", *shlex.split(written)]


@pytest.mark.parametrize(
    ("text", "number"), [("8k", 8000), ("8K", 8192), ("1G", 2**30), ("9e-1", 0.9), ("1_000", 1000), ("nan", None)]
)
def test_numbers_are_read_as_vllm_reads_them(text, number):
    assert parsed(f"vllm serve m --x {text}").number("x") == number


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve m --port 1",
        "vllm serve --port 1 m",
        "vllm serve --model m --port 1",
        "$ nohup vllm serve m --port 1",
        "vllm serve m \\\r\n  --port 1",
        "# tuned in May\nvllm serve m  # it's the small one\n  # --port 2\n  --port 1\n",
        "vllm\u00a0serve m\t--port 1",
        "python -m vllm.entrypoints.openai.api_server --model m --port 1",
        "python3 -m vllm.entrypoints.cli.main serve m --port 1",
        "python -u -X faulthandler -m vllm.entrypoints.openai.api_server --model m --port 1",
        "nohup vllm serve m --port 1 > serve.log 2>&1 &\n",
        "vllm serve m --port 1 &>> 'my log' < /dev/null",
        "vllm serve m --port 1 2>&1 | tee -a log",
        'vllm serve ${AUTOTUNE_UNSET:-m} --port "${AUTOTUNE_UNSET-${AUTOTUNE_ALSO_UNSET:=1}}" ${AUTOTUNE_UNSET:-}',
        "vllm serve m ${AUTOTUNE_UNSET:---port 1} ${AUTOTUNE_UNSET:+--seed 2}",
        "export NAME=m && PORT=1; vllm serve $NAME --port $PORT",
        "bash -lc 'exec vllm serve m --port 1'",
    ],
)
def test_ways_to_write_one_command(text):
    assert parsed(text).argv == ["vllm", "serve", "m", "--port", "1"]


@pytest.mark.parametrize(
    ("written", "whole"),
    [
        ("--kv-cache-memory=20", "--kv-cache-memory-bytes 20"),
        ("--gpu_memory_util 0.5", "--gpu-memory-utilization 0.5"),
        ("--limit-mm.image 0", "--limit-mm-per-prompt.image 0"),
        ("--api-k hunter2", "--api-key hunter2"),
        ("--max-num 4", "--max-num 4"),
    ],
)
def test_the_start_of_a_name_stands_for_the_whole_if_it_is_unique(written, whole):
    assert parsed(f"vllm serve m {written}").shell() == f"vllm serve m {whole}"


def test_variables_before_the_command_and_its_executable_are_kept():
    command = parsed("env A=1 B='x y' /opt/v/bin/vllm serve m")
    assert (command.env, command.executable) == ({"A": "1", "B": "x y"}, "/opt/v/bin/vllm")


def test_a_string_expands_what_a_shell_would(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    monkeypatch.setenv("PORT", "81")
    command = parsed("""vllm serve ~/m --port $PORT --a "${PORT}x \\$PORT" --b '$PORT' --c a#b --api-key "$MINE" """)
    assert command.argv[2:] == [
        *("/home/ann/m", "--port", "81", "--a", "81x $PORT", "--b", "$PORT", "--c", "a#b", "--api-key", "$MINE")
    ]


def test_words_that_a_shell_has_read_are_left_alone():
    words = ["vllm", "serve", "m", "--chat-template", "$HOME; {{ a | b }} # c"]
    assert parsed(words).argv == words


@settings(deadline=None)
@given(st.lists(st.text()))
def test_quoted_words_split_back(words):
    assert split_words(shlex.join(words)) == words


@settings(deadline=None)
@given(st.lists(st.sampled_from([*"'\"\\$=-.#~ \n", "--config", "--model", "-O", "m", "--a", "${"])))
def test_any_text_is_a_command_or_a_refusal(parts):
    try:
        outcome = parsed("vllm serve " + "".join(parts)).model
    except InputError as error:
        outcome = error.remedy
    assert outcome


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("vllm serve", "names no model"),
        ("sglang m", "does not start with `vllm serve`"),
        ("uv run vllm serve m", "--vllm"),
        ("vllm serve m n", "stray word"),
        ("vllm serve m --a 'b", "never closed"),
        ("vllm serve m & curl x", "`&`"),
        ("vllm serve m | grep a", "`|`"),
        ("vllm serve m --api-key <KEY> --port 1", "`<`"),
        ("pip install x && vllm serve m", "`&&`"),
        ('vllm serve m --seed "$(date)"', "`$(`"),
        ("vllm serve m --seed ${SEED:-`date`}", "```"),
        ("vllm serve ${MODEL%/}", "`${MODEL...`"),
        ("vllm serve $1", "`$1...`"),
        ("vllm serve m --port ${AUTOTUNE_UNSET:?give a port}", "Export AUTOTUNE_UNSET"),
        ("bash serve.sh", "shell script"),
        ("vllm serve m --seed $(date)", "`$(`"),
        ("vllm serve m --port $AUTOTUNE_UNSET", "Export AUTOTUNE_UNSET"),
        ("vllm serve m --served-model-name a \u2014port 1", "Write --port"),
        ("vllm serve m -max-num-seqs 1", "Write --max-num-seqs"),
        ("vllm serve m --tp 2", "Write -tp"),
        ("vllm serve m --a b\0", "NUL"),
        ("vllm serve m --config", "one file"),
        ("vllm serve m --config absent.yaml", "No such file"),
    ],
)
def test_a_command_that_cannot_run_is_explained(command, words):
    assert words in refusal(command)


def test_a_config_file_becomes_flags_and_the_command_line_wins(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: m\nport: 1\nmax_num_seqs: 8\nenforce-eager: true\nseed: null\nserved-model-name: [a, b]\n"
        "speculative-config:\n  method: ngram\nenable-prefix-caching: false\nno-async-scheduling: false\n"
    )
    command, warnings = parse_command("vllm serve --port 2 --config c.yaml", tmp_path)
    assert command.argv[2:] == [
        *("m", "--max-num-seqs", "8", "--enforce-eager", "--served-model-name", "a", "b"),
        *("--speculative-config", '{"method": "ngram"}', "--port", "2"),
    ]
    assert len(warnings) == 1
    assert "no-enable-prefix-caching: true" in warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_from_windows(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("model: 模型\r\nport: 1\r\n".encode(encoding))
    assert parsed("vllm serve --config c.yaml", tmp_path).argv[2:] == ["模型", "--port", "1"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"port: 1\napi-key: hunter2: x\n", "line 2"),
        (b"port: 1\n\tseed: 2\n", "line 2"),
        (b"- --port\n", "not a mapping"),
        (b"revision: 2024-13-45\n", "not valid YAML"),
        (b"a: &a {b: *a}\n", "not valid YAML"),
        (b"a: caf\xe9\n", "UTF-8"),
    ],
)
def test_a_broken_config_file_is_explained_without_quoting_it(tmp_path, content, words):
    (tmp_path / "c.yaml").write_bytes(content)
    message = refusal("vllm serve m --config c.yaml", tmp_path)
    assert words in message
    assert "hunter2" not in message


def test_settings_replace_every_spelling_of_their_flag_and_nothing_else():
    base = parsed("vllm serve m --max_num_seqs=4 --enable-prefix-caching -tp 1 --max-num-batched-tokens 8K")
    tuned = base.with_settings({"max-num-seqs": 8, "enable-prefix-caching": False, "max-num-batched-tokens": 8192})
    assert tuned.shell() == (
        "vllm serve m -tp 1 --max-num-batched-tokens 8K --max-num-seqs 8 --no-enable-prefix-caching"
    )
    assert tuned.changes_from(base) == {"max-num-seqs": 8, "enable-prefix-caching": False}


def test_commands_that_differ_only_in_spelling_have_one_key():
    key = parsed("vllm serve m -tp 2 --max_num_seqs=4").key
    assert key == parsed("vllm serve m --max-num-seqs 4 --tensor-parallel-size 2").key
    assert key != parsed("vllm serve m --max-num-seqs 8 --tensor-parallel-size 2").key
