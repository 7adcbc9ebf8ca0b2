"""Reads a page of metrics from stdin with Prometheus's own parser, and prints it as JSON.

It fails on a page that does not parse or that breaks the conventions for names.
"""

import json
import re
import sys

from prometheus_client import parser  # type: ignore[import-not-found]

SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}


def main() -> None:
    page = sys.stdin.read()
    series: dict[str, float] = {}
    for family in parser.text_string_to_metric_families(page):
        assert re.fullmatch(r"kvkeep(_[a-z]+)+", family.name), family.name
        assert not re.search(r"_(total|count|sum|bucket|ms|percent)$", family.name), family.name
        assert family.documentation, family.name
        for sample in family.samples:
            assert sample.name.removeprefix(family.name) in SUFFIXES[family.type], sample.name
            # The parser adds a missing `_total` by itself.
            assert re.search(rf"^{sample.name}[ {{]", page, re.MULTILINE), sample.name
            key = ":".join([sample.name.removeprefix("kvkeep_"), *sample.labels.values()])
            assert key not in series, key
            series[key] = sample.value
    json.dump(series, sys.stdout)


if __name__ == "__main__":
    main()
