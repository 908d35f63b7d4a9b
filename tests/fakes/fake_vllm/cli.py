"""The command line."""

import os
import sys

from fake_vllm import arguments, flags, settings
from fake_vllm.config import Config


def main(argv: list[str]) -> int:
    config = Config.from_environment()
    if argv in (["--version"], ["-v"]):
        config.record("version")
        print(config.version)
        return 0
    if argv[:1] != ["serve"]:
        print("usage: vllm [-v] {serve} ...", file=sys.stderr)
        return 2

    parser = flags.build_parser(config.extra_flags)
    if {"--help=all", "--help", "-h"} & set(argv):
        config.record("help")
        groups = "\n".join([parser.format_usage(), "Config Groups:", *flags.GROUPS])
        print(parser.format_help() if "--help=all" in argv else groups)
        return 0

    resolved = {}
    try:
        parsed = vars(parser.parse_args(arguments.normalise(argv[1:])))
        resolved = settings.resolve(parsed, config)
    finally:
        config.record("launch", argv=argv, flags=resolved, env=dict(os.environ))
    given = {name: value for name, value in parsed.items() if value != parser.get_default(name)}

    # Importing asyncio doubles the start-up time, and only a launch needs it.
    from fake_vllm.launch import launch

    return launch(config, resolved, given)
