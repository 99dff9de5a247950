"""Time us and the peers side by side: python -m benchmarks.speed [TABLE]

Contenders alternate in rounds, and a ratio compares times from the same round.
"""

import argparse
import contextlib
import gc
import importlib
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import data_gen
from benchmarks import contenders
from benchmarks.contenders import Size
from benchmarks.tables import print_table
from paren_rnn.cli import configure_tensorflow

SINGLE = Size(1, 8)
STACKED = Size(2, 30)
LARGE_SIZES = Size(1, 200, 1_000, 64, steps=2), Size(2, 200, 1_000, 64, steps=2)
# We use no XLA flags. A peer gets these if they help it.
FLAGS = {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false --xla_cpu_prefer_vector_width=512"}
# For each contender, its variants: a job and its environment. The fastest variant counts.
CONTENDERS: dict[str, list[tuple[Callable, dict[str, str]]]] = {
    "ours": [(contenders.create_our_job, {})],
    "ours, default recipe": [(partial(contenders.create_our_job, recipe="default"), {})],
    "JAX": [
        (partial(contenders.create_jax_job, columns=False), {}),
        *((partial(contenders.create_jax_job, columns=True), flags) for flags in ({}, FLAGS)),
    ],
    "PyTorch": [
        (partial(contenders.create_pytorch_job, threads=n), {}) for n in (1, os.cpu_count())
    ],
    "Keras, tuned": [
        (partial(contenders.create_keras_job, tuned=True), {}),
        (partial(contenders.create_keras_job, tuned=True, threads=1), FLAGS),
    ],
    "Keras, defaults": [(partial(contenders.create_keras_job, tuned=False), {})],
}
RELEASE_COMMIT = "c07dbf4"
BARE_IMPORT = ["-c", "import tensorflow, keras"]
_job: contenders.Job


def _prepare_job(make_job: Callable, size: Size, environment: dict[str, str]) -> None:
    global _job
    os.environ.update(environment)
    _job = make_job(size)
    _job()  # compiles


def _time_job() -> float:
    return timeit.timeit(_job, number=1)


def time_steps(size: Size, names: list[str], rounds: int) -> dict[str, np.ndarray]:
    """Seconds a step in each round. Threads and flags are per process, so each has its own."""
    with contextlib.ExitStack() as stack:
        workers = []
        for name in names:
            for make_job, environment in CONTENDERS[name]:
                pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                stack.enter_context(pool).submit(_prepare_job, make_job, size, environment).result()
                workers.append((name, pool))
        times = [[pool.submit(_time_job).result() for _, pool in workers] for _ in range(rounds)]
    variants = list(zip(workers, np.transpose(times) / size.steps, strict=True))
    return {n: select_fastest([t for (name, _), t in variants if name == n]) for n in names}


def select_fastest(timings: list[np.ndarray]) -> np.ndarray:
    return min(timings, key=np.median)


def format_ratios(ratios: np.ndarray) -> str:
    return f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


def benchmark_steps(*sizes: Size) -> None:
    milliseconds = []
    ratios = []
    for size in sizes:
        times = time_steps(size, list(CONTENDERS), rounds=9 if size.steps == 100 else 3)
        label = "{} x {units}, length {}, batch {:,}".format(*size[:3], units=size.units)
        medians = [np.median(t) * 1e3 for t in times.values()]
        milliseconds.append([label, *(f"{t:,.{2 if t < 100 else 0}f}" for t in medians)])
        peers = [times["JAX"], times["PyTorch"], times["Keras, tuned"], times["Keras, defaults"]]
        columns = [*peers[:3], select_fastest(peers)]
        ratios.append([label, *(format_ratios(peer / times["ours"]) for peer in columns)])
    print_table(["ms a step", *CONTENDERS], milliseconds)
    print_table(["their time over ours", "JAX", "PyTorch", "Keras, tuned", "the fastest"], ratios)


def time_command(*arguments: object) -> tuple[float, float]:
    """Run Python. Return the seconds from start to exit, and the peak memory in MB."""
    started = time.perf_counter()
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1e3


def time_in_rounds(commands: list[list], rounds: int) -> list[np.ndarray]:
    """For each command: its seconds and its megabytes, in each round."""
    return list(
        np.transpose([[time_command(*c) for c in commands] for _ in range(rounds)], (1, 2, 0))
    )


def save_keras_model(layers: int, path: Path) -> None:
    configure_tensorflow()
    contenders.build_keras_model(layers).save(path)


def write_strings(path: Path, count: int, max_length: int) -> Path:
    rng = random.Random(count)
    with path.open("w") as file:
        for _ in range(count):
            print("".join(rng.choices("()", k=rng.randint(1, max_length))), file=file)
    return path


def benchmark_training() -> None:
    rows = []
    for script in "matching", "matching2":
        rounds = []
        for seed in range(5):
            with tempfile.TemporaryDirectory() as out:
                seconds, _ = time_command("-m", script, "--seed", seed, "--out", out)
            import_seconds, _ = time_command(*BARE_IMPORT)
            rounds.append((seconds, import_seconds))
        ours, imports = np.transpose(rounds)
        medians = [f"{np.median(each):.1f}" for each in (ours, imports)]
        rows.append([f"{script}.py", *medians, format_ratios(ours / imports)])
    print_table(["script", "seconds", "the import", "ratio"], rows)


def benchmark_commands() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        # Each file comes with the batch sizes and padding steps that suit plain Keras best.
        files = {
            "a million strings of 1 to 30": (10**6, 30, [(512, 8), (512, 16)]),
            "4,000 strings of 1 to 10,000": (4_000, 10_000, [(128, 2_000), (128, 5_000)]),
        }
        for label, (count, max_length, variants) in files.items():
            files[label] = write_strings(directory / f"{count}.txt", count, max_length), variants
        for script, size in ("matching", SINGLE), ("matching2", STACKED):
            header = [f"{script}.py", "seconds", "MB over the import", "compared with", "ratio"]
            print_table(header, list(time_commands(script, size, files, directory)))


def time_commands(script: str, size: Size, files: dict, directory: Path):
    model = directory / f"{script}-0"
    keras_model = directory / "lstm.keras"
    tool = ["-m", "paren_rnn"]
    time_command("-m", script, "--seed", 0, "--out", model)
    long_string = "(" * 5_000 + ")" * 5_000
    plot = [*tool, "plot", "cells", model, long_string, "--out", directory / "cells.png"]
    short_commands = [[*tool, "check", model, "(()())"], [*tool, "verify", model], plot]
    import_times, one_string, verified, plotted = time_in_rounds([BARE_IMPORT, *short_commands], 2)

    def format_row(label: str, ours: np.ndarray, other: str, seconds: np.ndarray) -> list[str]:
        memory = ours[1].max() - np.median(import_times[1])
        other = f"{other}, {np.median(seconds):.1f} s"
        return [
            label,
            f"{np.median(ours[0]):.1f}",
            f"{memory:.0f}",
            other,
            format_ratios(ours[0] / seconds),
        ]

    yield format_row("`check`, one string", one_string, "the import", import_times[0])
    yield format_row("`verify`", verified, "the import", import_times[0])
    yield format_row("`plot cells`, 10,000 characters", plotted, "the import", import_times[0])

    # In a child, since every later child's peak memory would start from this process's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(save_keras_model, size.layers, keras_model).result()
    for label, (file, variants) in files.items():
        peers = [
            ["-m", "benchmarks.keras_check", keras_model, file, *variant] for variant in variants
        ]
        ours, *others = time_in_rounds([[*tool, "check", model, "--file", file], *peers], 2)
        yield format_row(
            f"`check`, {label}", ours, "Keras", select_fastest([other[0] for other in others])
        )


def benchmark_memory() -> None:
    """Peak memory of matching2.py at the extremes of the limit on sizes."""
    rows = []
    names = ("--length", "--units", "--batch-size", "--epochs")
    size_limits = (1_000, 256, 125), (25, 256, 5_000), (1_000, 6, 5_000), (1_000, 88, 280)
    for sizes in [(*limit, 2) for limit in size_limits]:
        options = [word for pair in zip(names, sizes, strict=True) for word in pair]
        peaks = []
        for recipe in "original", "default":
            with tempfile.TemporaryDirectory() as out:
                peaks.append(
                    time_command("-m", "matching2", "--recipe", recipe, "--out", out, *options)[1]
                )
        rows.append([f"{number:,.0f}" for number in (*sizes, *peaks)])
    print_table(["length", "units", "batch", "last epoch", "original, MB", "default, MB"], rows)


def measure_sweep_memory() -> list[float]:
    """The megabytes that the process holds after each of several runs."""
    import matching

    megabytes = []
    for seed in range(15):
        matching.train(seed=seed, quiet=True)
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        megabytes.append(pages * os.sysconf("SC_PAGE_SIZE") / 1e6)
    return megabytes


def benchmark_sweep() -> None:
    """Memory that each train() keeps, once the first two have loaded all that is shared."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        megabytes = pool.submit(measure_sweep_memory).result()
    slope, _ = np.polyfit(range(len(megabytes) - 2), megabytes[2:], 1)
    print(f"each train() keeps {slope:.0f} MB\n")


def time_proofs(script: str) -> list[float]:
    module = importlib.import_module(script)
    configure_tensorflow(thread_count=1)
    from paren_rnn.verification import prove_model

    models = [module.train(seed=seed, quiet=True).model for seed in range(5)]
    return [np.median(timeit.repeat(partial(prove_model, m), number=1, repeat=5)) for m in models]


def benchmark_proof() -> None:
    rows = []
    for script in "matching", "matching2":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds = pool.submit(time_proofs, script).result()
        rows.append([f"{script}.py", format_ratios(np.array(seconds))])
    print_table(["script", "seconds for a proof"], rows)


def load_released_generator():
    """Return data_gen.py of release 0.4.0, which is vectorized. This needs the git history."""
    command = ["git", "show", f"{RELEASE_COMMIT}:data_gen.py"]
    source = subprocess.run(command, capture_output=True, check=True).stdout
    namespace: dict = {}
    exec(source, namespace)
    return namespace["gen_data_batch"]


def benchmark_data() -> None:
    generators = data_gen.gen_data_batch, load_released_generator()
    rows = []
    for length in 8, 30, 1_000:
        jobs = [partial(generator, 100, length) for generator in generators]
        count = 2_000 // length
        times = [
            [timeit.timeit(job, "gc.enable()", number=count, globals={"gc": gc}) for job in jobs]
            for _ in range(21)
        ]
        ours, vectorized = np.transpose(times) / count * 1e3
        medians = [f"{np.median(each):.2f}" for each in (ours, vectorized)]
        rows.append([f"{length:,}", *medians, format_ratios(ours / vectorized)])
    print_table(["length", "`gen_data_batch`, ms", "vectorized, ms", "ratio"], rows)


BENCHMARKS = {
    "steps": partial(benchmark_steps, SINGLE, STACKED),
    "large-steps": partial(benchmark_steps, *LARGE_SIZES),
    "training": benchmark_training,
    "commands": benchmark_commands,
    "proof": benchmark_proof,
    "memory": benchmark_memory,
    "sweep": benchmark_sweep,
    "data": benchmark_data,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=BENCHMARKS, help="default: all")
    selected = parser.parse_args().table
    for name, run_benchmark in BENCHMARKS.items():
        if selected in (None, name):
            run_benchmark()
