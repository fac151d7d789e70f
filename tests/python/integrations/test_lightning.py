"""Lightning's Trainer and Fabric, beside their own DDP."""

import os
import signal
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors import signal_connector
from torch import nn
from torch.testing import assert_close

import accelerator
import shardine
from checkpoints import barrier, rank
from lightning_ranks import (
    DATA,
    Joined,
    Late,
    Manual,
    Model,
    assert_equal,
    fitted,
    loader,
    new_trainer,
    weights,
)
from programs import ROOT, TORCHRUN, run
from ranks import ON_CPU, on_ranks, run_ranks
from reference import local
from shardine.lightning import ShardineStrategy, load_from_checkpoint

SHARED = ("shared",)


@on_ranks(2, transports=ON_CPU)
def test_it_ends_on_the_bits_of_ddp():
    for build in (Model, lambda: Model(optimizer="ours"), Manual):
        expected = fitted(build(), DDPStrategy(find_unused_parameters=True))
        assert_equal(fitted(model := build()), expected)
        assert "2 ranks" in shardine.describe(model)
    assert_equal(fitted(Late(seed=rank())), fitted(Model(), ShardineStrategy("zero2", shards=1)))


@on_ranks(2, transports=ON_CPU)
def test_a_step_may_add_a_penalty_on_all_weights():
    class Penalized(Model):
        def training_step(self, x):
            penalty = sum(each.abs().sum() for each in self.parameters())
            return super().training_step(x) + 0.01 * penalty

    assert_equal(fitted(Penalized()), fitted(Penalized(), "ddp"))


@on_ranks(2, transports=SHARED)
def test_accumulation_clipping_and_each_precision_follow_ddp():
    def half():
        return {
            "plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**18))]
        }

    plain = fitted(Model(), "ddp")
    for options, strategy, tolerance in [
        (lambda: {"accumulate_grad_batches": 3}, "zero1", 1e-6),
        (lambda: {"accumulate_grad_batches": 3, "gradient_clip_val": 0.05}, "full", 1e-6),
        (lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}, "full", 1e-6),
        (lambda: {"precision": "bf16-mixed"}, "full", 0),
        (lambda: {"precision": "bf16-true"}, "full", 1e-2),
        (lambda: half() | {"gradient_clip_val": 0.5}, "full", 1e-4),
    ]:
        expected = fitted(Model(), "ddp", **options())
        actual = fitted(model := Model(), ShardineStrategy(strategy), **options())
        assert_close(actual, expected, rtol=0, atol=tolerance)
        assert not torch.equal(actual["head.weight"].float(), plain["head.weight"])
    scaler = model.trainer.precision_plugin.scaler
    assert isinstance(scaler, shardine.GradScaler)
    assert scaler.get_scale() < 2.0**18


@on_ranks(2, transports=SHARED)
def test_every_entry_point_works_twice_and_leaves_the_model_usable():
    results = []
    for strategy in ("ddp", "shardine"):
        model, own = Model(), []
        for _ in range(2):
            trainer = new_trainer(strategy, max_epochs=1)
            own.append(trainer.validate(model, loader(), verbose=False))
            trainer.fit(model, loader())
            own.append(trainer.test(model, loader(), verbose=False))
            # The ranks get as many batches, and then not.
            own += [trainer.predict(model, loader(DATA[:count])) for count in (8, 5)]
        results.append([own, model(DATA)])
    assert_equal(*results)


def write_checkpoints(folder):
    class Watched(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["note"] = "kept"

    for name, strategy in [("ours", "shardine"), ("ddp", "ddp")]:
        saver = ModelCheckpoint(
            folder / name, "{epoch}", monitor="score", save_top_k=2, save_last=True
        )
        callbacks = [saver, EarlyStopping("score")]
        fitted(Watched(9), strategy, max_epochs=3, enable_checkpointing=True, callbacks=callbacks)
        barrier()
        assert sorted(p.name for p in (folder / name).iterdir()) == [
            "epoch=1.ckpt",
            "epoch=2.ckpt",
            "last.ckpt",
        ]
    expected = fitted(Model(9), max_epochs=4)
    for name in ("ours", "ddp"):
        for model in (Model(9, seed=1), Late(9, seed=1)):
            assert_equal(
                fitted(model, ckpt_path=folder / name / "last.ckpt", max_epochs=4), expected
            )
        for state in model.trainer.optimizers[0].state.values():
            assert (type(state["step"]), state["exp_avg"].placements[0].is_shard()) == (
                torch.Tensor,
                True,
            )


def resume_at_another_size(folder):
    ours, ddp = (
        fitted(Model(9, "ours", 1), strategy, folder / name / "last.ckpt", max_epochs=4)
        for name, strategy in [("ours", "shardine"), ("ddp", "ddp")]
    )
    assert_close(ours, ddp)


def test_checkpoints_resume_at_any_size_and_so_do_those_of_ddp(tmp_path):
    run_ranks(write_checkpoints, {"folder": tmp_path}, 2)
    run_ranks(resume_at_another_size, {"folder": tmp_path}, 3)
    model = load_from_checkpoint(Model, tmp_path / "ours/last.ckpt", seed=5)
    assert (model.hparams.width, model.hparams.seed) == (9, 5)
    assert_equal(weights(model), weights(Model.load_from_checkpoint(tmp_path / "ddp/last.ckpt")))


@on_ranks(2, transports=SHARED)
def test_an_average_resumes_from_a_name_that_differs_by_rank():
    class Local(Model):
        def validation_step(self, x):
            self.log("score", self(x).square().mean())

    def run_with(strategy, epochs, path=None):
        saver = ModelCheckpoint(strategy, "{score:.6f}", monitor="score")
        options = {"callbacks": [saver, EMAWeightAveraging(decay=0.5)], "max_epochs": epochs}
        return fitted(
            Local(), strategy, path, enable_checkpointing=True, **options
        ), saver.best_model_path

    assert_close(run_with("shardine", 2, run_with("shardine", 1)[1])[0], run_with("ddp", 2)[0])


@on_ranks(2, transports=SHARED)
def test_an_average_is_validated_on_a_loader_of_unknown_length():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(DATA[:4])

    results = []
    for strategy in ("ddp", "shardine"):
        trainer = new_trainer(strategy, max_epochs=1, callbacks=[EMAWeightAveraging(decay=0.5)])
        trainer.fit(model := Model(), loader(), loader(Stream()))
        results.append((trainer.callback_metrics["score"], weights(model)))
    assert_close(*results)


@on_ranks(2, transports=SHARED)
def test_slurms_signal_saves_and_requeues_wherever_it_finds_each_rank():
    class Signalled(Model):
        def training_step(self, x):
            if (self.global_step, rank()) == (1, 0):
                signal.raise_signal(signal.SIGUSR1)
            return super().training_step(x)

        def on_train_batch_end(self, *_):
            if (self.global_step, rank()) == (3, 1):
                signal.raise_signal(signal.SIGUSR1)

    expected = fitted(Model(), max_steps=2)
    os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2")
    os.environ.update(SLURM_NODEID="0", SLURM_PROCID=str(rank()), SLURM_LOCALID=str(rank()))
    commands = []
    signal_connector.call = commands.append
    fitted(Signalled(), environment=SLURMEnvironment, max_epochs=1)
    assert commands == ([["scontrol", "requeue", "7"]] if rank() == 0 else [])
    assert [path.name for path in Path().glob("hpc*")] == ["hpc_ckpt_1.ckpt"]
    assert_equal(fitted(Model(seed=1), environment=SLURMEnvironment, max_steps=2), expected)


class HeadOnly(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {
            k: v for k, v in checkpoint["state_dict"].items() if "head" in k
        }

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = self.state_dict() | checkpoint["state_dict"]


@on_ranks(2, transports=SHARED)
def test_hooks_may_edit_a_checkpoint_and_a_hyperparameter_is_never_pickled():
    trained = fitted(model := HeadOnly())
    model.hparams["loss"] = nn.MSELoss()
    os.environ["HOME"] = str(Path.cwd())
    with pytest.warns(UserWarning, match="'loss' is not saved"):
        model.trainer.save_checkpoint("~/head.ckpt", weights_only=True)
    fresh = weights(model := HeadOnly(seed=1))
    new_trainer().test(model, loader(), "head.ckpt", verbose=False)
    assert_equal(weights(model), {k: (trained if "head" in k else fresh)[k] for k in fresh})
    with pytest.raises(RuntimeError, match="lacks 'body"):
        new_trainer().test(Model(), loader(), "head.ckpt")


@on_ranks(1, transports=SHARED)
def test_what_cannot_work_is_refused_before_training():
    class Quasi(Model):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    class Averaging(StochasticWeightAveraging):
        pass

    for action, message in [
        (lambda: ShardineStrategy("zero3"), "unknown strategy"),
        (lambda: ShardineStrategy(ddp_comm_hook=print), "for DDP"),
        (lambda: ShardineStrategy(start_method="spawn"), "torchrun"),
        (lambda: fitted(Model(), ShardineStrategy(shards=2)), "must divide the 1 ranks"),
        (lambda: fitted(Model(), plugins=[AsyncCheckpointIO()]), "Leave the plugin out"),
        (lambda: fitted(Model(), callbacks=[Averaging(0.1)]), "WeightAveraging"),
        (lambda: fitted(Quasi()), "LBFGS needs unsharded"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            action()


class OnAccelerator(CPUAccelerator):
    def setup_device(self, _):
        pass

    @staticmethod
    def get_parallel_devices(count):
        return [torch.device(accelerator.DEVICE, rank + 1) for rank in range(count)]


class WithoutCollectives(ShardineStrategy):
    """torch has none for the simulated device, and Lightning's own are not what is tested."""

    def reduce(self, tensor, *_, **__):
        return tensor


@accelerator.only_simulated
@on_ranks(2, transports=SHARED)
def test_on_an_accelerator_state_stays_where_the_step_runs_until_teardown():
    accelerator.install()  # autograd counts the devices at the first backward
    expected = fitted(Model(optimizer="ours"), max_epochs=2)
    seen = set()

    class Watch(lightning.Callback):
        def on_train_batch_start(self, trainer, model, batch, *_):
            for state in trainer.optimizers[0].state.values():
                seen.add(
                    (
                        batch.device.type,
                        local(state["exp_avg"]).device.type,
                        state["step"].device.type,
                    )
                )

    for policy, home in [
        (shardine.OffloadPolicy(), "simulated"),
        (shardine.CPUOffloadPolicy(), "cpu"),
    ]:
        model = Model(optimizer="ours")
        for epochs, path in [(1, None), (2, "first.ckpt")]:
            strategy = WithoutCollectives(offload_policy=policy, process_group_backend="gloo")
            trainer = new_trainer(
                strategy, accelerator=OnAccelerator(), max_epochs=epochs, callbacks=[Watch()]
            )
            trainer.fit(model, loader(), ckpt_path=path)
            trainer.save_checkpoint("first.ckpt")
        assert seen == {("simulated", home, "cpu")}
        seen.clear()
        state = trainer.optimizers[0].state[model.head.weight]
        assert local(model.head.weight).is_cpu
        assert local(state["exp_avg"]).is_cpu
        assert_close(weights(model), expected)


@on_ranks(2, transports=SHARED)
def test_fabric_follows_its_ddp_and_resumes():
    def train(strategy, steps, path=None, empty_init=False):
        fabric = lightning.Fabric(
            accelerator="cpu", strategy=strategy, devices=2, plugins=[Joined()]
        )
        fabric.launch()
        with fabric.init_module(empty_init=empty_init):
            module = Model()
        model, optimizer = fabric.setup(module, torch.optim.AdamW(module.parameters(), eps=1e-2))
        state = {"model": model, "optimizer": optimizer, "step": 0}
        if path:
            assert fabric.load(path, state) == {"note": "kept"}
        for x in DATA.view(4, 2, 2, 5)[state["step"] : steps, rank()]:
            with fabric.no_backward_sync(model):
                fabric.backward(model.training_step(x))
            fabric.backward(model(-x).mean())
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
            optimizer.zero_grad()
        fabric.save(f"{strategy}-{steps}", state | {"step": steps, "note": "kept"})
        return weights(module)

    train("ddp", 2)
    train("shardine", 2)
    expected = train("ddp", 4)
    assert_close(train("shardine", 4, empty_init=True), expected)
    assert_close(train("shardine", 4, "shardine-2"), expected)
    assert_close(train("shardine", 4, "ddp-2"), expected)
    assert Path("shardine-2").is_dir()


@on_ranks(2, transports=SHARED)
def test_fabric_runs_steps_and_marked_methods_as_forwards_in_its_precision():
    class Marked(Model):
        def embed(self, x):
            return nn.functional.linear(self.body(x), self.head.weight)

    results = []
    for strategy in ("ddp", "shardine"):
        fabric = lightning.Fabric(
            accelerator="cpu",
            strategy=strategy,
            devices=2,
            precision="bf16-mixed",
            plugins=[Joined()],
        )
        fabric.launch()
        model = fabric.setup(Marked())
        model.mark_forward_method("embed")
        with torch.no_grad():
            results.append([model.training_step(DATA), model.embed(DATA)])
    assert_equal(*results)


def test_the_example_runs_under_lightnings_own_launcher(tmp_path):
    status, out, err = run(sys.executable, ROOT / "examples/lightning_trainer.py", cwd=tmp_path)
    assert status == 0, err
    assert out.count("reloaded model agrees") == 1


@pytest.mark.skipif(os.environ.get("SHARDINE_TEST_LONG") != "1", reason="set SHARDINE_TEST_LONG=1")
def test_the_example_runs_under_torchrun(tmp_path):
    example = ROOT / "examples/lightning_trainer.py"
    status, out, err = run(*TORCHRUN, "--nproc-per-node=2", example, cwd=tmp_path)
    assert (status, out.count("reloaded model agrees")) == (0, 1), err
