"""Print what a fit on an executor sends and receives for each file, pass by pass.

The first task of each fit only checks the workers.
"""

import pickle
import tempfile
from concurrent.futures import Executor, Future

import workloads

import polars_poisson as pp


class Metered(Executor):
    def submit(self, task):
        (future := Future()).set_result(result := task())
        sent, received = (len(pickle.dumps(own)) / 1e3 for own in (task, result))
        print(f"  {sent:8,.0f} kB out {received:8,.0f} kB back")
        return future


if __name__ == "__main__":
    for name in ("cells", "mixed", "dense"):
        work = workloads.make(name)
        with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
            work.data.write_parquet(file.name)
            print(name)
            pp.fit(file.name, work.formula, exposure=work.exposure, executor=Metered())
