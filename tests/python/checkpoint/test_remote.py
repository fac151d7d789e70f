"""Checkpoints and exports in a bucket of an S3 server."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn

import published
import shardine
from published import assert_equal, assert_same_model, on_first
from ranks import IS_LONG, on_ranks, run_alone, run_ranks
from shardine import _command
from shardine._checkpoint import remote

SHARED = {"transports": ("shared",)}
#: botocore would try ten times, with growing pauses.
IMPATIENT = {"AWS_MAX_ATTEMPTS": "1"}


def network(seed, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, width), nn.Linear(width, 3))


def trained(seed):
    model = shardine.shard(network(seed))
    optimizer = shardine.optim.AdamW(model.parameters())
    model(torch.ones(2, 8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer, "step": seed}


def values_of(state):
    moments = [each["exp_avg"].full_tensor() for each in state["optimizer"].state.values()]
    return dict(shardine.full_tensors(state["model"])) | {"step": state["step"], "moments": moments}


def save_a_series(bucket):
    files = bucket.connect()
    os.chdir(tempfile.mkdtemp(dir="."))  # the ranks share no folder
    assert shardine.latest_checkpoint(bucket / "run") is None
    for step in range(4):
        save = shardine.async_save if step % 2 else shardine.save
        save(bucket / f"run/step-{step}", trained(step), keep=2)
    shardine.save(bucket / "run/step-3/", trained(3))
    assert shardine.latest_checkpoint(Path(bucket / "run")) == bucket / "run/step-3"
    names = files.find(bucket / "run")
    assert {each.split("/")[2] for each in names} == {"step-2", "step-3"}
    assert len(names) == 2 * 5  # two shard files, the manifest and two marks
    assert not list(Path().iterdir())


def resume(bucket):
    bucket.connect()
    shardine.load(shardine.latest_checkpoint(bucket / "run"), state := trained(9))
    torch.testing.assert_close(values_of(state), values_of(trained(3)))
    if dist.get_rank() == 0:
        assert _command.main(["verify", bucket / "run/step-3"]) == 0
        assert _command.main(["export", bucket / "run/step-3", bucket / "out"]) == 0
    dist.barrier()
    shardine.load_pretrained(model := shardine.shard(network(1)), bucket / "out")
    assert_equal(shardine.full_tensors(model), shardine.full_tensors(state["model"]))


def test_a_series_is_kept_and_opens_at_another_world_size(bucket):
    run_ranks(save_a_series, {"bucket": bucket}, 2)
    run_ranks(resume, {"bucket": bucket}, 3)


@on_ranks(2, **SHARED)
def test_large_files_go_in_parts_and_a_rank_reads_only_its_ranges(bucket):
    bucket.connect()
    model = shardine.shard(network(0, width=5500))
    size = 4 * sum(each.numel() for each in model.parameters())
    shardine.save(bucket / "large", {"model": model})
    shardine.export(model, bucket / "weights")
    parts = [each for each in bucket.requests() if "partNumber" in each[1]]
    assert 3 * 2 <= len(parts) <= 3 * 3  # of at least 50 MiB
    for load in (
        lambda model: shardine.load(bucket / "large", {"model": model}),
        lambda model: shardine.load_pretrained(model, bucket / "weights"),
    ):
        other, before = shardine.shard(network(1, width=5500)), len(bucket.requests())
        dist.barrier()
        load(other)
        ranges = [count for _, _, count in bucket.requests()[before:] if count]
        assert size <= sum(ranges) < 1.001 * size
        assert len(ranges) < 30
        assert_equal(shardine.full_tensors(other), shardine.full_tensors(model))


@on_ranks(2, **SHARED)
def test_bad_buckets_raise_on_every_rank_and_change_nothing(bucket):
    files = bucket.connect(**IMPATIENT)
    shardine.save(bucket / "run/step-1", trained(1))
    shardine.save(bucket / "run/step-2", state := trained(2))
    before = values_of(state)
    for call in (shardine.save, shardine.load, lambda path, _: shardine.latest_checkpoint(path)):
        with pytest.raises(RuntimeError, match="s3://absent/run.*there is no bucket 'absent'"):
            call("s3://absent/run", state)
    assert not files.exists("absent")
    with pytest.raises(RuntimeError, match="Protocol not known: s4"):
        shardine.save("s4://bucket/run", state)

    def refusing(*rule):
        with on_first() as is_first:
            is_first and bucket.refuse(*rule)

    refusing("PUT", "shard-00002", 403)
    with pytest.raises(RuntimeError, match="could not write s3://.*shard-00002.*PermissionError"):
        shardine.save(bucket / "run/step-2", trained(3))
    # A request that fails is no damage, or the run would go on from an older checkpoint.
    refusing("GET", "step-2/save", 403)
    with pytest.raises(RuntimeError, match="could not read s3://.*step-2.*PermissionError"):
        shardine.latest_checkpoint(bucket / "run")
    refusing("PUT", "shard-00001", 503, 2)  # which S3 asks its clients to retry
    shardine.save(bucket / "other", state)
    shardine.load(bucket / "run/step-2", state)

    (file,) = files.glob(bucket / "run/step-1/*/shard-00002*")
    data = files.cat_file(file)
    for damage, fault in [
        (lambda: files.pipe_file(file, data[:-1] + bytes([data[-1] ^ 1])), "the checksum of"),
        (lambda: files.rm_file(file), "No such file"),
    ]:
        with on_first() as is_first:
            is_first and damage()
        with pytest.raises(RuntimeError, match=f"{Path(file).name}: {fault}"):
            shardine.load(bucket / "run/step-1", state)
    assert_equal(values_of(state), before)


def check_a_long_listing(bucket):
    files = bucket.connect()
    files.pipe({bucket / f"run/log-{index:04}": b"" for index in range(1001)})
    shardine.save(bucket / "run/step-1", {"step": 1}, alone=True)
    assert remote.names_in(bucket / "run")[-1] == "step-1"
    assert any("continuation-token" in path for _, path, _ in bucket.requests())


def test_a_listing_has_more_than_one_page(bucket):
    run_alone(check_a_long_listing, {"bucket": bucket})


def lose_the_server(bucket, server):
    """The ranks reach it by a second port, which then leads nowhere."""
    files = bucket.connect(**IMPATIENT)
    shardine.save(bucket / "run/last", trained(1))
    gone = type(files)(endpoint_url=f"http://127.0.0.1:{server}", use_listings_cache=False)
    gone.retries, finish, file_system = 1, remote.Upload.finish, remote.file_system

    def finish_and_lose(upload):
        finish(upload)
        if "shard-" in upload._file.path:
            remote.file_system = lambda url: (gone, file_system(url)[1])

    with (
        mock.patch.object(remote.Upload, "finish", finish_and_lose),
        pytest.raises(
            RuntimeError, match="s3://.*Could not connect.*No earlier checkpoint is lost"
        ),
    ):
        shardine.save(bucket / "run/last", trained(2))
    remote.file_system = file_system
    shardine.load(shardine.latest_checkpoint(bucket / "run"), state := trained(9))
    assert_equal(values_of(state), values_of(trained(1)))


def test_a_server_that_goes_away_gives_an_error_and_loses_nothing(bucket):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run_ranks(lose_the_server, {"bucket": bucket, "server": closed.getsockname()[1]}, 2)


def resume_and_die(bucket, victim, trial, progress):
    """The victim is killed at one of its requests, in a save of a new name or over the old one."""
    bucket.connect()
    state = trained(0)
    if latest := shardine.latest_checkpoint(bucket / "run"):
        shardine.load(latest, state)
        assert_equal(values_of(state), values_of(trained(state["step"])))
    assert state["step"] >= int(progress.read_text())
    dist.barrier()
    requests, file_system = itertools.count(), remote.file_system
    last = zlib.crc32(bytes([trial])) % (6 if victim else 170)

    def counting(url):
        if dist.get_rank() == victim and next(requests) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return file_system(url)

    with mock.patch.object(remote, "file_system", counting), pytest.raises(RuntimeError):  # noqa: PT012
        for step in itertools.count(state["step"] + 1):
            shardine.save(bucket / f"run/step-{step // 2}", trained(step), keep=1)
            if dist.get_rank() != victim:
                progress.write_text(str(step))


def check_the_last(bucket, progress):
    files = bucket.connect()
    shardine.load(shardine.latest_checkpoint(bucket / "run"), state := trained(0))
    assert state["step"] >= int(progress.read_text()) > 0
    shardine.save(bucket / "run/step-1000", state, keep=1)
    assert len(files.find(bucket / "run")) == 5


def test_kills_during_saves_lose_no_checkpoint(bucket, tmp_path):
    (progress := tmp_path / "progress").write_text("0")
    for trial in range(100 if IS_LONG else 4):
        victim = int(trial % 4 == 0)
        arguments = {"bucket": bucket, "victim": victim, "trial": trial, "progress": progress}
        run_ranks(resume_and_die, arguments, 2, victim=victim)
    run_ranks(check_the_last, {"bucket": bucket, "progress": progress}, 2)


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="it starts no thread at exit")
def test_a_save_that_is_under_way_at_exit_ends(bucket):
    """A host's name is looked up in a pool of threads, which Python closes early."""
    program = (
        "import shardine, sys, time\n"
        "from shardine._checkpoint import remote\n"
        "status = remote.status\n"
        "remote.status = lambda url: time.sleep(0.02) or status(url)\n"
        "shardine.async_save(sys.argv[1], {'step': 1})"
    )
    environment = os.environ | bucket.environment("localhost")
    subprocess.run([sys.executable, "-c", program, bucket / "last"], env=environment, check=True)
    assert any(each[:1] == ("PUT",) and "/committed" in each[1] for each in bucket.requests())


@on_ranks(2, **SHARED)
def test_a_model_from_a_bucket_keeps_its_url_as_its_name(bucket):
    import peft

    files = bucket.connect()
    published.publish(published.llama)
    shardine.export(
        shardine.from_pretrained(cls := hf.AutoModelForCausalLM, "base"), bucket / "in/base"
    )
    model = shardine.from_pretrained(cls, bucket / "in", subfolder="base")
    assert model.name_or_path == model.config.name_or_path == bucket / "in/base"
    tuned = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    tuned.save_pretrained("adapter")
    opened, tokens = shardine.from_pretrained(cls, "adapter"), torch.tensor([[3, 4, 5]])
    torch.testing.assert_close(opened(tokens).logits, tuned(tokens).logits)
    assert opened.peft_config["default"].base_model_name_or_path == bucket / "in/base"
    with pytest.raises(ValueError, match="cannot read a tokenizer from s3.*Pass processing_class"):
        shardine.trl.SFTTrainer(bucket / "in/base")
    with on_first() as is_first:
        is_first and files.rm(bucket / "in/base/model.safetensors")
    with pytest.raises((OSError, RuntimeError), match=r"no file named model.safetensors.*s3://"):
        shardine.from_pretrained(cls, bucket / "in/base")


@on_ranks(2, **SHARED)
def test_models_of_transformers_go_to_a_bucket_and_come_back(bucket):
    bucket.connect()
    for build in (published.tied, published.mixtral):
        plain = published.publish(build)
        model = shardine.from_pretrained(hf.AutoModelForCausalLM, "base")
        for name, write in {
            "saved": type(model).save_pretrained,
            "exported": shardine.export,
        }.items():
            write(model, url := bucket / f"{build.__name__}/{name}")
            assert_same_model(shardine.from_pretrained(hf.AutoModelForCausalLM, url), plain)
            shardine.load_pretrained(other := shardine.shard(published.on_meta(type(plain))), url)
            assert_same_model(other, plain)
            with pytest.raises(
                RuntimeError, match="model.safetensors exists.*Write to a new folder"
            ):
                write(model, url)


def use_another_file_system():
    state = {"model": network(0)}
    for step in range(3):
        shardine.save(f"memory://run/step-{step}", state, keep=1)
    shardine.load(shardine.latest_checkpoint("memory://run"), {"model": (other := network(1))})
    assert_equal(other.state_dict(), state["model"].state_dict())
    assert remote.names_in("memory://run") == ["step-2"]


def test_any_file_system_of_fsspec_will_do():
    run_alone(use_another_file_system, {})


def test_long_saves_and_loads_show_progress(tmp_path, monkeypatch, capfd):
    def lines():
        shardine.save(tmp_path / "last", state := {"model": network(0)}, alone=True)
        shardine.load(tmp_path / "last", state, alone=True)
        shardine.export(state["model"], tmp_path / "out", alone=True)
        return capfd.readouterr().err

    assert not lines()
    monkeypatch.setenv("SHARDINE_PROGRESS_SECONDS", "1e-9")
    shown = lines()
    assert all(f"[shardine.{each}] 100% of" in shown for each in ("save", "load", "export"))
