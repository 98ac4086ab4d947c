from helpers import read_json_output, start_python

SCRIPT = """
import json, pathlib, sys, warnings, jax, numpy, rage

warnings.simplefilter("error")
cache_directory = pathlib.Path(sys.argv[1])
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
jax.jit(lambda x: -x)(1)  # The cache can be enabled after the first compilation.
rage.cache_compilations(cache_directory)

def triple(x):
    return 3 * x

def square(x):
    return x * x

def call_and_detect_hit(function):
    jax.clear_caches()
    events.clear()
    return [int(jax.jit(function)(numpy.int32(2))), "/jax/compilation_cache/cache_hits" in events]

results = {"first": call_and_detect_hit(triple), "second": call_and_detect_hit(triple)}
entry_paths = list(cache_directory.glob("*-cache"))
call_and_detect_hit(square)
for entry_path in entry_paths:
    entry_path.write_bytes(entry_path.read_bytes()[:20])
results["truncated"] = call_and_detect_hit(triple)
results["repaired"] = call_and_detect_hit(triple)
results["unrelated"] = call_and_detect_hit(square)
print(json.dumps(results))
"""


def test_cache_compilations_rewrites_truncated_entry(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", raising=False)
    assert read_json_output(start_python(SCRIPT, tmp_path)) == {  # The output, and whether it was a cache hit.
        "first": [6, False],
        "second": [6, True],
        "truncated": [6, False],
        "repaired": [6, True],
        "unrelated": [4, True],
    }
