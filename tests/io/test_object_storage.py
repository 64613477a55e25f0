"""S3 in and out, against a moto server on this machine. Every call names that endpoint."""

import hashlib
import io
import json
import os
import pickle

import boto3
import polars as pl
import pytest
from moto.server import ThreadedMotoServer

import polars_poisson as pp
from tests.helpers import cli, same

SECRET = "a-dummy-secret-key"


@pytest.fixture(scope="module")
def options():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield {
        "aws_endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "aws_region": "us-east-1",
        "aws_access_key_id": "dummy-id",
        "aws_secret_access_key": SECRET,
    }
    server.stop()


@pytest.fixture(autouse=True)
def _nothing_else_is_contacted(monkeypatch):
    for name in [name for name in os.environ if name.upper().startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def bucket(options, rows, request):
    """A bucket that holds `rows` as a hive folder and as a CSV file."""
    s3 = boto3.resource(
        "s3",
        endpoint_url=options["aws_endpoint_url"],
        region_name="us-east-1",
        aws_access_key_id="dummy-id",
        aws_secret_access_key=SECRET,
    )
    bucket = s3.create_bucket(Bucket=hashlib.sha256(request.node.name.encode()).hexdigest()[:20])
    for (level,), part in rows.group_by("b"):
        part.drop("b").write_parquet(content := io.BytesIO())
        bucket.put_object(Key=f"lake/b={level}/0.parquet", Body=content.getvalue())
    bucket.put_object(Key="rows.csv", Body=rows.write_csv().encode())
    return bucket


def contents(bucket, prefix):
    found = bucket.objects.filter(Prefix=prefix)
    return {own.key.removeprefix(prefix): own.get()["Body"].read() for own in found}


@pytest.mark.parametrize("name", ["lake", "lake/", "lake/**/*.parquet", "rows.csv"])
def test_inputs(bucket, options, rows, name):
    fit = pp.fit(f"s3://{bucket.name}/{name}", "y ~ b + x", storage_options=options)
    same(fit.tidy(), rows.poisson.fit("y ~ b + x").tidy())
    assert SECRET.encode() not in pickle.dumps(fit)
    assert pp.read(f"s3://{bucket.name}/{name}", storage_options=options).collect().height == 600


def test_a_delta_table(bucket, options, rows):
    url = f"s3://{bucket.name}/table"
    for part in (rows, rows.head(7)):
        part.write_delta(url, mode="overwrite", storage_options=options | {"allow_http": "true"})
    assert pp.read(url, storage_options=options).collect().height == 7


def test_save_and_load(bucket, options, rows):
    fit, url = rows.poisson.fit("y ~ a"), f"s3://{bucket.name}/models/m.json"
    assert fit.save(url, storage_options=options) == url
    assert pp.load(url, storage_options=options).tidy().equals(fit.tidy())
    with pytest.raises(pp.DataError, match="Cannot read 's3://.*none.json"):
        pp.load(f"s3://{bucket.name}/none.json", storage_options=options)
    with pytest.raises(pp.OutputError, match="Cannot write 's3://no-bucket"):
        fit.save("s3://no-bucket/m.json", storage_options=options)


def test_commands_publish_with_a_manifest(bucket, options, rows, tmp_path):
    def run(*arguments):
        settings = {name.upper(): value for name, value in options.items()}
        return cli(*arguments, env=os.environ | settings, cwd=tmp_path)

    root = f"s3://{bucket.name}"
    for more in (["--augment"], []):
        done = run("fit", f"{root}/lake", "y ~ a", "--out", f"{root}/out", *more)
        assert done.returncode == 0, done.stderr
    files = contents(bucket, "out/")
    named = json.loads(files["manifest.json"])["files"]
    assert set(named) == {"tidy.parquet", "glance.parquet", "model.json"}
    assert "augment.parquet" not in files
    assert all(
        hashlib.sha256(files[name]).hexdigest() == own["sha256"] for name, own in named.items()
    )
    done = run("predict", f"{root}/out", f"{root}/rows.csv", "--out", f"{root}/scores.parquet")
    assert done.returncode == 0, done.stderr
    assert pl.read_parquet(contents(bucket, "scores")[".parquet"]).height == rows.height
    assert not list(tmp_path.iterdir())


def test_a_job_leaks_no_secret_and_overwrites_nothing(bucket, options, tmp_path):
    root, job = f"s3://{bucket.name}", tmp_path / "job.toml"
    text = f'report = true\nout = "{root}/out"\n[input]\npath = "{root}/lake"\n'
    text += '[models.m]\nformula = "y ~ b"'
    job.write_text(text)
    assert f"{root}/out/report.html" in pp.run_job(job, storage_options=options).files
    assert not any(SECRET.encode() in content for content in contents(bucket, "out/").values())
    bucket.put_object(Key="out/n.tidy.parquet", Body=b"mine")
    before = contents(bucket, "out/")
    job.write_text(text.replace("models.m", "models.n"))
    with pytest.raises(pp.DataError, match="n.tidy.parquet"):
        pp.run_job(job, storage_options=options)
    assert contents(bucket, "out/") == before


def test_credentials_in_a_url_are_refused_and_not_repeated(options):
    with pytest.raises(pp.UsageError, match="not in a URL") as caught:
        pp.read(f"s3://id:{SECRET}@bucket/x", storage_options=options)
    assert SECRET not in str(caught.value)
