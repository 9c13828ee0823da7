"""Trains the classifier of Brown et al. (2019), and scores it on that paper's test as it learns.

    python benchmarks/complexity_paper.py paper                   # at full size; complexity.py reports it too
    python benchmarks/complexity_paper.py paper_16 --width 16
    python benchmarks/complexity_paper.py report

It needs only numpy, scipy, torch and safetensors.
"""

from dataclasses import replace

import complexity
from training_course import Course, print_courses, read_options

from rmdl_task.faraday.telescopes import POSSUM_EARLY
from rmdl_task.networks.cnn import paper
from rmdl_task.networks.device import choose_device

PUBLISHED_FALSE_POSITIVE_RATE = 1481 / 49_799  # the paper's Table 2


def main():
    options, design = read_options(__doc__, [paper.ClassifierTraining], count=100_000)
    if options.label == "report":
        print_courses("cnn", options.out)
        return
    device = choose_device(options.device)
    operator = paper.make_operator(POSSUM_EARLY, device)
    tables = [
        replace(table, polarisation=table.polarisation.to(device), channel_noise=table.channel_noise.to(device))
        for table in complexity.table_one_chunks(options.count, options.seed)
    ]

    def score(network):
        def method(spectra, _):
            return {options.label: paper.classify(network, operator, spectra)[0]}

        results = complexity.apply(method, tables, device)
        complexity.keep(results, options.out)
        found = results[options.label]
        missed = complexity.missed(found, PUBLISHED_FALSE_POSITIVE_RATE)
        return complexity.error_rates(found) | {"% FN at the published % FP": missed}

    checkpoint, course = options.out / f"cnn_{options.label}.checkpoint", Course("cnn", options, device, score)
    paper.train_paper(POSSUM_EARLY, design, options.seed + 1, device, checkpoint, course)


if __name__ == "__main__":
    main()
