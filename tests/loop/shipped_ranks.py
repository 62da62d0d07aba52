"""Trains two shipped configs briefly on the digits, as one of any number of processes."""

import sys

import fnpar
from fnpar.experiments import training
from fnpar.experiments.config import find_config, parse_config, read_tables

NAMES = ("slow_links_one_bit", "slow_links_bmuf")
SETTINGS = ("data.name=digits", "model.hidden=[32]", "run.replicas=4", "run.steps=36")

if __name__ == "__main__":
    fnpar.init(cpu_devices=1)
    for name in NAMES:
        config = parse_config(read_tables(find_config(name), SETTINGS))
        training.train(config, f"{sys.argv[1]}/{name}")
