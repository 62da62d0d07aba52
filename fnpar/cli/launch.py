"""`fnpar launch`: start a command's processes, watch them, and restart them when one fails."""

import argparse
from pathlib import Path

from fnpar.cluster import launcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "fnpar launch -n PROCESSES [options] -- COMMAND..."
    parser.add_argument(
        "-n", dest="processes", type=int, required=True, help="processes to start on this host"
    )
    parser.add_argument(
        "--max-restarts",
        type=int,
        default=3,
        metavar="K",
        help="how often to start again after a failure; never after exit code 2 (default: 3)",
    )
    parser.add_argument(
        "--min-processes",
        type=int,
        metavar="M",
        help="go on without lost hosts and ranks that keep failing, down to M processes over all "
        "hosts, and grow when hosts come",
    )
    parser.add_argument(
        "--log-dir",
        type=Path,
        metavar="DIR",
        help="folder for each rank's log (default: a new temporary one)",
    )
    hosts = parser.add_argument_group(
        "several hosts",
        "Run one launcher on each. All need the same secret: the file ~/.fnpar/secret, which "
        "node 0 creates, or else FNPAR_SECRET_FILE or FNPAR_SECRET.",
    )
    hosts.add_argument("--nodes", type=int, default=1, metavar="N", help="the number of hosts")
    hosts.add_argument("--node-rank", type=int, metavar="I", help="this host's number, from 0")
    hosts.add_argument(
        "--coordinator", metavar="HOST:PORT", help="a free port on node 0, on a private network"
    )
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="COMMAND", help="what each process runs"
    )


def run(args: argparse.Namespace) -> int:
    return launcher.launch(
        args.program[1:] if args.program[:1] == ["--"] else args.program,
        processes=args.processes,
        max_restarts=args.max_restarts,
        min_processes=args.min_processes,
        log_dir=args.log_dir,
        nodes=args.nodes,
        node_rank=args.node_rank,
        coordinator=args.coordinator,
    )
