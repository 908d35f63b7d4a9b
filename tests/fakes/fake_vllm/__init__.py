"""A stand-in for the `vllm` executable that starts at once and fails on request.

`EXECUTABLE` answers `--version`, `serve --help=all` and `serve MODEL ...`, also through a symlink. It
needs only the standard library, and binds 127.0.0.1 whatever `--host` says, unless FAKE_VLLM_IN_CONTAINER is set.
 `test_contract.py` holds
it to the real engine.

FAKE_VLLM_CONFIG holds a JSON object, or the path of a file with one, read at each start. Every key
is optional:

    version        "0.32.0". One that ends in "+cpu" selects the CPU back end's log lines and defaults
    step_s         0.002, the constant cost of a scheduler step. 0 streams as fast as possible
    token_s        step_s / 50, the cost of each token in a step
    startup_s      0, a wait before the weights are reported as loaded
    kv_tokens      the KV capacity; otherwise taken from --kv-cache-memory-bytes, or 1,048,576
    answer_tokens  [8, 40], the range of natural answer lengths; the prompt decides which
    chat_template  true; false is a base model, which refuses chats
    extra_flags    more flags that take a value, such as ["--swap-space"]
    events         a file that JSON lines are appended to
    faults         a list of faults

A fault is {"kind": ..., conditions, keys of that kind}. It fires when all its conditions hold:

    when       {"max-num-seqs": 16 or {"min": 8, "max": 32}}, compared with the resolved flags
    in_flight  at least this many requests are in flight, the arriving one included
    after      this many requests have already arrived in this launch (to spare a warm-up)
    text       the request's JSON has this in it
    once       this marker file is absent; firing creates it

At start-up:

    exit            print `log` and exit with `code` (1)
    hang            never become ready
    hog             the child touches `bytes` of memory over `seconds` (0) before the server is ready
    escape          the child starts its own session, and the server leaves it running at shutdown
    ignore_sigterm  the server and the child both ignore SIGTERM
    leak_key        log the API key in the clear, where the real engine prints '***'
    subclass        --scheduler-cls is, by `mode`: "ignored", "broken" (its base class is missing), "disobeyed"
                    (the sequence limit stays as launched) or "flattered" (steps are quicker once it is lower)

On the engine when a request arrives, each at most once a launch:

    hog           as above, when it has `in_flight` or `after`
    crash         log `log`, kill the child, fail the open requests, and exit with status 0
    stall         /health stays 200 and nothing moves, for `seconds` (for ever)
    slow_prefill  for `seconds` (1) no token is produced, and only KV use moves

On every request that meets the conditions (`tokens` defaults to half the answer):

    http_error    answer with `status` (500), and `log` as the message
    stream_error  after `tokens`, an error event and then [DONE]
    drop          after `tokens`, close the connection
    short         finish normally after `tokens`
    no_usage      leave out the usage
    ignore        act as if the request lacked `field`
    reasoning     the first `tokens` (all) arrive in delta.reasoning
    tool_calls    the tokens arrive as the arguments of a tool call
    merge         `tokens` (4) tokens a chunk
    silent        the first `tokens` (all) decode to no text
    early_role    send the role chunk on arrival, not with the first token
    drift         `share` of each token's probability moves to the runner-up
    no_logprobs   leave out the log-probabilities

Every event has "event", "pid" and "time" (seconds since the epoch):

    version, help
    launch   "argv", "env" and "flags" (dashed names, defaults filled in; empty if parsing failed)
    child    "parent"; its "pid" is the EngineCore's
    request  "path", "body" and "in_flight", for each completion request that passes authentication

The scheduler and the API honour the batch limits, the context length, prefix caching, the block size,
the served names, the names of --lora-modules, the API keys, --scheduler-cls, --stream-interval,
--trust-request-chat-template and --enable-prompt-tokens-details. Other flags are parsed and recorded only.
"""

from pathlib import Path

EXECUTABLE = Path(__file__).resolve().with_name("vllm")
