"""One byte changed, in a manifest, a data file or the index."""

import json
import random
from collections import Counter
from pathlib import Path

import reprodb
from benchmarks.faults.scene import Scene, code, quick, stored


def _says_the_same(one: bytes, other: bytes) -> bool:
    """White space is not content, nor is a digit beyond float64."""
    try:
        return bool(json.loads(one) == json.loads(other))
    except ValueError:
        return False


def _in_use(path: Path, case: str) -> bool:
    goldens = map(Path.read_text, Path("golden", case).glob("golden-*.json"))
    return path.name.startswith("golden-") or all(path.stem in text for text in goldens)


def flip(scene: Scene, chance: random.Random, count: int) -> Counter[str]:
    tally: Counter[str] = Counter()
    with scene.fresh():
        answer = quick("breaks", "--json")
        (index,) = Path("golden/.cache").glob("*.sqlite*")
        sound = {**stored(), index: index.read_bytes()}
        for trial in range(count):
            suffix = (".json", ".h5", index.suffix)[trial % 3]
            path = chance.choice(sorted(path for path in sound if path.suffix == suffix))
            damaged = bytearray(sound[path])
            damaged[chance.randrange(len(damaged))] ^= chance.randint(1, 255)
            used = path != index and _in_use(path, path.parts[1])
            path.write_bytes(damaged)
            if path == index:
                assert quick("breaks", "--json") == answer
                tally["in the index, without effect"] += 1
            elif _says_the_same(damaged, sound[path]):
                tally["that left the content as it was"] += 1
            else:
                status, output = quick("verify")
                assert status == 2 and path.name in output, output
                broken = chance.random() < 0.5
                with code(1e-3 if broken else 1e-5):
                    result = reprodb.check(f"cases.py:{path.parts[1]}")
                assert result.verdict == "error" or not (used or broken == result.passed), result
                tally[f"in {suffix} files, reported"] += 1
            path.write_bytes(sound[path])
            index.write_bytes(sound[index])
    return tally
