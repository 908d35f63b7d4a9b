"""What a job sends for each row, and what it writes."""

import csv
import json

import pyarrow.parquet
import pytest
from fake_vllm import EXECUTABLE
from inprocess import invoke, show, study
from jobs import assert_each_row_once, job, lines, sent

import autotune

SCHEMA = {"type": "json_schema", "json_schema": {"name": "gist", "schema": {"type": "object"}}}


def test_each_row_is_sent_once_as_it_is_and_gets_a_line_of_batch_output(project):
    said = job(project).stdout
    texts = [json.loads(line)["text"] for line in (project.folder / "work.jsonl").read_text().splitlines()]
    expected = [{"model": "./tiny", "messages": [{"role": "user", "content": text}]} for text in texts]
    assert sorted(sent(project), key=str) == sorted(expected, key=str)
    assert_each_row_once(project)
    line = lines(project)[0]
    assert list(line) == ["id", "custom_id", "response", "error"]
    assert list(line["response"]) == ["status_code", "request_id", "body"]
    assert line["response"]["body"]["choices"][0]["message"]["content"].startswith(" the river")
    assert "64 of 64 rows succeeded, 0 failed." in said
    assert not project.living_engines()


def test_the_prompt_and_further_fields_go_into_every_request_and_not_into_the_store(project):
    project.write_workload([{"id": "a", "title": "Tides", "text": "High water", "system": "Old"}])
    (project.folder / "prompt.txt").write_bytes("Sum up {title},\r\n\\times: {text}\r\n".encode("utf-8-sig"))
    extra = json.dumps({"chat_template_kwargs": {"enable_thinking": False}, "response_format": SCHEMA})
    wording = ("--template-file", "prompt.txt", "--system", "Be laconic.", "--extra-body", extra)
    said = job(project, *wording, "--max-tokens", 4, "--temperature", 0).stdout
    messages = [
        {"role": "system", "content": "Be laconic."},
        {"role": "user", "content": "Sum up Tides,\n\\times: High water"},
    ]
    assert sent(project) == [
        {"model": "./tiny", "messages": messages, "max_tokens": 4, "temperature": 0, **json.loads(extra)}
    ]
    assert lines(project)[0]["custom_id"] == "a"
    assert "1 of 1 row succeeded (1 cut at the bound), 0 failed." in said
    stored = b"".join(path.read_bytes() for path in project.folder.glob("autotune.db*") if path.is_file())
    assert not [word for word in (b"laconic", b"Sum up", b"gist", b"High water") if word in stored]
    shown = json.loads(invoke(project, "inspect", "work.jsonl", *wording, "--json").stdout)
    assert shown["first_request"]["messages"] == messages


def test_a_study_takes_the_same_options_and_remembers_them(project):
    study(project, "--system", "Be laconic.", "--extra-body", '{"top_k": 7}', "--trials", "2")
    (project.folder / "events.jsonl").unlink()
    invoke(project, "confirm", "--rounds", 1)
    chats = [body for body in sent(project) if "messages" in body]
    assert chats
    assert {(body["messages"][0]["content"], body["top_k"]) for body in chats} == {("Be laconic.", 7)}


def test_batch_input_goes_as_it_is_written(project):
    chat = {"messages": [{"role": "developer", "content": "Hi", "name": "x"}], "max_completion_tokens": 5, "user": "u"}
    calls = [("/v1/chat/completions", chat), ("/v1/completions", {"prompt": "Once"}), ("/sleep", {"prompt": "No"})]
    project.write_workload(
        {"custom_id": f"request-{at}", "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}}
        for at, (url, body) in enumerate(calls)
    )
    job(project, status=1)
    assert sorted(sent(project), key=len) == [{"model": "./tiny", "prompt": "Once"}, {"model": "./tiny", **chat}]
    errors = {line["custom_id"]: bool(line["error"]) for line in lines(project)}
    assert errors == {"request-0": False, "request-1": False, "request-2": True}


def test_rows_that_cannot_be_served_get_error_lines_and_another_try(project):
    rows = ['{"text": "Fine"}', '{"text": " "}', '{"text": "Torn', json.dumps({"text": "word " * 300})]
    rows.append('{"prompt": "Failed then", "model": "./tiny", "status": "error"}')
    (project.folder / "work.jsonl").write_text("\n".join(rows))
    ended = job(project, "--max-tokens", 200, serve=("--max-model-len", "128"), status=1)
    assert_each_row_once(project, 5, failed=(2, 3, 4))
    assert "2 of 5 rows succeeded, 3 failed." in ended.stdout
    assert "The row at line 4 failed: This model's maximum context length" in ended.stderr
    (project.folder / "work.jsonl").write_text("\n".join([rows[0], '{"text": "A"}', '{"text": "B"}', *rows[3:]]))
    (project.folder / "events.jsonl").unlink()
    job(project, "--max-tokens", 200, serve=("--max-model-len", "1024"))
    assert_each_row_once(project, 5)
    assert len(sent(project)) == 3


def test_adapters_get_their_own_rows(project):
    project.write_workload({"prompt": f"Row {at}", "model": name} for at, name in enumerate(("legal", "./tiny") * 2))
    job(project, serve=("--enable-lora", "--lora-modules", "legal=./tiny"))
    assert sorted(body["model"] for body in sent(project)) == ["./tiny", "./tiny", "legal", "legal"]


def test_a_few_rows_first_and_then_the_rest(project):
    assert "Without --limit" in job(project, "--limit", 3).stdout
    assert_each_row_once(project, 3)
    job(project)
    assert_each_row_once(project)
    job(project, "--limit", 3)
    assert_each_row_once(project)
    assert (len(sent(project)), len(project.events("launch"))) == (64, 2)


def test_the_table_has_the_rows_in_order_with_their_answers(project):
    rows = [
        {"text": "Héllo\u2028", "answer": "42", "n_words": 1, "tags": ["a"]},
        {"text": "=1+1", "answer": 7, "n_words": 2.5},
        {"text": ""},
    ]
    project.write_workload(rows)
    project.fake(faults=[{"kind": "reasoning", "text": "1+1"}])
    said = "".join(
        job(project, "--table", f"t.{ending}", status=1).stdout for ending in ("jsonl", "csv", "parquet") * 2
    )
    assert len(project.events("launch")) == 1
    table = [json.loads(line) for line in (project.folder / "t.jsonl").read_text().splitlines()]
    ours = ["model_answer", "reasoning", "tool_calls", "finish_reason", "error"]
    assert [list(row) for row in table] == [["custom_id", "text", "answer", "n_words", "tags", *ours]] * 3
    assert [(row["text"], row["answer"], row["n_words"]) for row in table] == [
        ("Héllo\u2028", "42", 1),
        ("=1+1", "7", 2.5),
        ("", None, None),
    ]
    assert [[bool(row[name]) for name in ours] for row in table] == [[1, 0, 0, 1, 0], [0, 1, 0, 1, 0], [0, 0, 0, 0, 1]]
    assert pyarrow.parquet.read_table(project.folder / "t.parquet").to_pylist() == [
        table[0] | {"tags": '["a"]'},
        *table[1:],
    ]
    with (project.folder / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["text"] for row in csv.DictReader(file)] == ["Héllo\u2028", "'=1+1", ""]
    assert "1 cell got a leading apostrophe" in said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--out", "work.jsonl"), "the job's input"),
        (("--out", "autotune.db"), "its store"),
        (("--out", "tiny"), "no plain file"),
        (("--out", "answers.csv"), "--table"),
        (("--out", "nowhere/out.jsonl"), "No such file"),
        (("--table", "out.jsonl"), "input or output"),
        (("--table", "t.xlsx"), "names no format"),
        (("--table", "mine.csv"), "left alone"),
        (("--extra-body", "{thinking: false}"), "not valid JSON"),
        (("--extra-body", '{"messages": []}'), "cannot set `messages`"),
        (("--extra-body", '{"temperature": "hot"}'), "not a number"),
        (("--template-file", "gone.txt"), "Cannot read"),
        (("--template", "{text}", "--template-file", "mine.csv"), "Both"),
        (("--url", "http://127.0.0.1:1/v1"), "runs already"),
        (("--workload", "lengths.jsonl"), "no text to answer"),
    ],
)
def test_bad_input_is_refused_before_any_launch(project, options, cause):
    (project.folder / "mine.csv").write_text("text,answer\na,b\n")
    (project.folder / "lengths.jsonl").write_text('{"input_tokens": 5, "output_tokens": 5}\n')
    assert cause in job(project, *options, status=2).stderr
    assert not project.events("launch")
    assert not (project.folder / "out.jsonl").exists()


def test_what_it_measured_is_an_unconfirmed_study_that_others_build_on(project):
    job(project)
    shown = show(project)
    assert (shown["job"]["succeeded"], shown["ending"]["state"]) == (64, "finished")
    assert (shown["verdict"]["confirmed"], shown["verdict"]["gain_claimed"]) == (False, False)
    assert "64 of 64 rows succeeded" in invoke(project, "show").stdout
    assert "serve ./tiny" in invoke(project, "export").stdout
    invoke(project, "report")
    assert "The job ran best" in (project.folder / "autotune-report.html").read_text()
    study(project)
    assert autotune.open_study(project.folder / "autotune.db")._study.spec.warm_start.winner.study == shown["name"]
    invoke(project, "confirm", "--name", shown["name"], "--rounds", 1)
    assert show(project, "--name", shown["name"])["verdict"]["confirmed"]


def test_from_python(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    options = autotune.Options(workload="work.jsonl", model="./tiny", vllm=EXECUTABLE, extra_body={"max_tokens": 2})
    result = autotune.run_job(options, "out.jsonl", limit=5)
    assert (result.rows, result.succeeded, result.failed, result.cut) == (5, 5, 0, 5)
    assert not result.study.verdict.confirmed
