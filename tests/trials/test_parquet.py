import duckdb
import numpy as np

from tests.support.cli import tensortap, tensortap_json
from tests.support.recording import Recording, record_sample, weight


def test_duckdb_queries_the_files_of_several_runs_in_place(tmp_path):
    record_sample(tmp_path / "full")
    recording = Recording(tmp_path / "it's; odd", reductions="mean,max")
    recording.step({"loss": float("nan"), "Net_fc.weight": weight(9)})
    recording.close()
    done = tensortap_json("export", "--parquet", tmp_path / "full", tmp_path / "out")
    tensortap("export", "--parquet", tmp_path / "it's; odd", "--out", tmp_path / "out" / "second.parquet")

    def query(columns, where):
        return duckdb.execute(f"select {columns} from read_parquet(?) where {where}", [f"{tmp_path}/out/*"]).fetchall()

    assert query("count(*)", "run = 'full'") == [(done["rows"],)]
    assert query("run, step, value", "tensor = 'Net_fc.weight' and statistic = 'max' order by run, step") == [
        *(("full", step, weight(step).max()) for step in range(6)),
        ("it's; odd", 0, weight(9).max()),
    ]
    assert query("step, value", "kind = 'loss' and mode = 'EVAL' order by step") == [(0, 11.0), (1, 13.0)]
    assert np.isnan(query("value", "kind = 'loss' and run != 'full'")[0][0])
