"""After Hugging Face's Trainer or Accelerate is refused, each remedy trains, saves or resumes."""

import os
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import shardine
from checkpoints import barrier, on_first, rewrite_manifest
from hugging_face import as_under_torchrun, llama
from hugging_face_trainer import new_trainer
from lightning_ranks import weights
from ranks import on_ranks
from reference import Trainee, assert_same, batch, mlp, plain_loop, unsharded
from shardine.accelerate import Accelerator
from shardine.transformers import Trainer
from versions import Counter, CountingLoop, assert_at, counting_trainer, optimizer_and_scheduler


def refused(message):
    return pytest.raises((FileNotFoundError, RuntimeError, ValueError), match=message)


def seeded(build):
    torch.manual_seed(0)
    return build()


def trained(cls=Trainer, extras=None, **options):
    settings = {"max_steps": 2, "optim": "sgd", "save_strategy": "no"} | options
    (trainer := new_trainer(cls, llama, "out", extras, **settings)).train()
    return weights(trainer.model)


def restart():
    """Accelerate keeps its first settings for the life of the process."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def the_trainer_is_told_to_use_the_cpu():
    if torch.accelerator.is_available():
        return
    with refused("each would train alone. Pass use_cpu=True to TrainingArguments"):
        trained(use_cpu=False)
    restart()
    assert_close(trained(use_cpu=True), trained(hf.Trainer))
    restart()
    with refused("each would train alone.*cpu=True to Accelerator"):
        Accelerator(cpu=False)
    restart()
    assert_trains(Accelerator(cpu=True))


def assert_trains(accelerator, tolerance=1e-5):
    actual, expected = Trainee(accelerator.prepare(seeded(mlp))), unsharded(mlp)
    plain_loop(actual)
    plain_loop(expected)
    assert_same(actual, expected, tolerance)


def an_argument_of_the_trainer_is_left_out():
    for name in ("auto_find_batch_size", "enable_jit_checkpoint", "save_on_each_node"):
        with refused(f"leave {name} out: "):
            trained(**{name: True})
    arguments = hf.TrainingArguments("out", use_cpu=True)
    arguments.deepspeed = True  # the constructor would need DeepSpeed
    with refused("leave deepspeed out: "):
        Trainer(llama(), arguments)
    actual = trained(save_strategy="steps", save_steps=2, per_device_train_batch_size=3)
    assert_close(actual, trained(hf.Trainer, per_device_train_batch_size=3))
    assert_close(load_file("out/checkpoint-2/model.safetensors"), actual)


def a_policy_takes_the_place_of_a_hook_of_ddps():
    hook = accelerate.DistributedDataParallelKwargs(
        comm_hook=accelerate.DDPCommunicationHookType.BF16
    )
    with refused("leave comm_hook out: .*pass mp_policy=MixedPrecisionPolicy"):
        Accelerator(kwargs_handlers=[hook])
    policy = shardine.MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)
    assert_trains(Accelerator(mp_policy=policy), tolerance=2e-3)


def even_batches_take_the_place_of_a_join():
    accelerator = Accelerator()
    rows = torch.utils.data.DataLoader(batch(0, 0), batch_size=1)
    model, rows = accelerator.prepare(seeded(mlp), rows)
    with (
        mock.patch.object(Accelerator, "multi_device", True),  # on CPUs, Accelerate never joins
        refused("leave join_uneven_inputs out: .*Keep even_batches on"),
    ):
        accelerator.join_uneven_inputs([model])
    outputs = [accelerator.gather_for_metrics(model(row).detach()) for row in rows]
    assert_close(torch.cat(outputs), seeded(mlp)(batch(0, 0)))


def a_callback_saves_on_every_rank():
    class Saves(hf.TrainerCallback):
        def __init__(self, is_everywhere):
            self.is_everywhere = is_everywhere

        def on_step_end(self, _args, state, _control, model, **_):
            if self.is_everywhere or state.is_world_process_zero:
                model.save_pretrained("by-callback")

    with refused("so call it on every rank.*must do so on every rank|ranks disagree"):
        trained(extras={"callbacks": [Saves(is_everywhere=False)]})
    actual = trained(extras={"callbacks": [Saves(is_everywhere=True)]})
    assert_close(load_file("by-callback/model.safetensors"), actual)


def a_model_on_the_meta_device_is_filled():
    shardine.export(expected := seeded(llama), "initial")
    with torch.device("meta"):
        model = llama()
    accelerator = Accelerator()
    model = accelerator.prepare(model)
    with refused("is on the meta device, and has no values.*shardine.load_pretrained first"):
        accelerator.save_model(model, "filled")
    shardine.load_pretrained(model, "initial")
    accelerator.save_model(model, "filled")
    assert_close(load_file("filled/model.safetensors"), weights(expected))


def a_quantized_model_is_loaded_in_bf16():
    on_first(lambda: seeded(llama).save_pretrained("published"))
    model = hf.LlamaForCausalLM.from_pretrained("published")
    model.is_quantized, model.quantization_method = True, "gptq"  # as transformers marks it
    with refused("quantized by gptq cannot be sharded. Load it in bf16"):
        Accelerator().prepare(model)
    model, plain = (
        hf.LlamaForCausalLM.from_pretrained("published", dtype=torch.bfloat16) for _ in range(2)
    )
    tokens = torch.tensor([[3, 4, 5]])
    assert_close(Accelerator().prepare(model)(tokens).logits, plain(tokens).logits)


def the_adafactor_of_transformers_gives_way_to_ours():
    def stepped(cls, kind):
        accelerator, model = cls(cpu=True), seeded(mlp)
        model, optimizer = accelerator.prepare(model, kind(model.parameters()))
        accelerator.backward(model(batch(0, accelerator.process_index)).square().mean())
        optimizer.step()
        return weights(accelerator.unwrap_model(model))

    with refused("the Adafactor of transformers cannot step shards. Use shardine.optim.Adafactor"):
        stepped(Accelerator, hf.Adafactor)
    expected = unsharded(mlp)
    plain_loop(expected, torch.optim.Adafactor(expected.model.parameters()), steps=1)
    for kind in (torch.optim.Adafactor, shardine.optim.Adafactor):
        assert_close(stepped(Accelerator, kind), weights(expected.model))


def a_hook_casts_a_copy():
    def save_half(models, _weights, folder):
        if accelerator.is_main_process:
            halves = {name: each.half() for name, each in models[0].state_dict().items()}
            save_file(halves, f"{folder}/half.safetensors")

    accelerator = Accelerator()
    model = seeded(mlp)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    with (
        accelerator.register_save_state_pre_hook(lambda models, *_: models[0].half()),
        refused("a hook made the sharded weight.*Cast or resize a copy"),
    ):
        accelerator.save_state("hooked")
    accelerator.register_save_state_pre_hook(save_half)
    accelerator.save_state("hooked")
    assert_close(load_file("hooked/half.safetensors"), weights(seeded(mlp).half()))
    assert_close(weights(model), weights(seeded(mlp)))


def a_first_run_does_not_resume_and_a_later_one_counts_on():
    def new_loop():
        return CountingLoop(project_dir="numbered", automatic_checkpoint_naming=True)

    on_first(lambda: Path("numbered/checkpoints").mkdir(parents=True))
    loop = new_loop()
    with refused("there is no complete checkpoint in"):
        loop.accelerator.load_state()
    for _ in range(2):
        loop.train()
        loop.accelerator.save_state()
    loop = new_loop()
    loop.accelerator.load_state("numbered/checkpoints/checkpoint_1")
    loop.train()
    with refused("already exists. After load_state, set .*iteration to the next free number"):
        loop.accelerator.save_state()
    loop.accelerator.project_configuration.iteration = 2
    loop.accelerator.save_state()
    assert_resumes(None, 3, new_loop())


def assert_resumes(folder, step, loop=None):
    loop = loop or CountingLoop()
    loop.accelerator.load_state(folder)
    assert loop.step == step
    loop.train()


def plain_loop_of_accelerate():
    loop = CountingLoop()
    loop.accelerator = accelerate.Accelerator(cpu=True, step_scheduler_with_optimizer=False)
    model = Counter()
    loop.model, loop.optimizer, loop.scheduler = loop.accelerator.prepare(
        model, *optimizer_and_scheduler(model)
    )
    loop.accelerator.register_for_checkpointing(loop)
    return loop


def save_after(steps, loop, *folders):
    for _ in range(steps):
        loop.train()
    for folder in folders:
        loop.accelerator.save_state(folder)
    barrier()


def a_folder_that_accelerate_wrote_over_is_loaded_by_it_or_avoided():
    save_after(1, CountingLoop(), "overwritten", "intact")
    save_after(2, plain_loop_of_accelerate(), "overwritten")
    with refused("own save_state has written over.*accelerate.Accelerator, or pass another"):
        assert_resumes("overwritten", 2)
    assert_resumes("overwritten", 2, plain_loop_of_accelerate())
    assert_resumes("intact", 1)


def the_optimizer_of_the_earlier_save_is_removed():
    def mix(folder, last, other, name):
        """Saves of format version 1 left the plain optimizer's file in place."""
        shutil.copytree(last, folder)
        copy = shutil.copytree if name == "shardine" else shutil.copy
        copy(f"{other}/{name}", f"{folder}/{name}")
        rewrite_manifest(f"{folder}/shardine", lambda manifest: manifest.update(version=1))
        os.utime(f"{folder}/optimizer.pt", (2**32, 2**32))

    def resumed(folder):
        (trainer := counting_trainer("resumed", max_steps=4, save_strategy="no")).train(folder)
        return trainer

    counting_trainer("ours", max_steps=2).train()
    counting_trainer("theirs", hf.Trainer, max_steps=2).train()
    for last, other, name, remove in [
        ("ours", "theirs", "optimizer.pt", os.remove),
        ("theirs", "ours", "shardine", shutil.rmtree),
    ]:
        print(folder := f"{last}-last")
        on_first(partial(mix, folder, f"{last}/checkpoint-2", f"{other}/checkpoint-1", name))
        with refused("optimizers of two saves.*remove optimizer.pt.*remove the folder shardine"):
            resumed(folder)
        on_first(partial(remove, f"{folder}/{name}"))
        trainer = resumed(folder)
        assert_at(4, trainer.model, trainer.lr_scheduler)


CASES = [
    the_trainer_is_told_to_use_the_cpu,
    an_argument_of_the_trainer_is_left_out,
    a_policy_takes_the_place_of_a_hook_of_ddps,
    even_batches_take_the_place_of_a_join,
    a_model_on_the_meta_device_is_filled,
    a_quantized_model_is_loaded_in_bf16,
    the_adafactor_of_transformers_gives_way_to_ours,
    a_hook_casts_a_copy,
    a_first_run_does_not_resume_and_a_later_one_counts_on,
    a_folder_that_accelerate_wrote_over_is_loaded_by_it_or_avoided,
    the_optimizer_of_the_earlier_save_is_removed,
    a_callback_saves_on_every_rank,
]


@on_ranks(2, transports=("shared",))
def test_a_refusal_under_hugging_face_names_the_remedy_and_works_with_it():
    as_under_torchrun()
    for case in CASES:
        case()


@on_ranks(2, transports=("shared",))
def test_a_state_with_hooks_needs_no_optimizer():
    as_under_torchrun()
    accelerator = Accelerator()
    model = accelerator.prepare(torch.nn.Linear(2, 2))
    accelerator.register_save_state_pre_hook(lambda *_: None)
    saved = dict(shardine.full_tensors(model))
    accelerator.save_state("state")
    torch.nn.init.zeros_(model.weight)
    accelerator.load_state("state")
    assert_close(dict(shardine.full_tensors(model)), saved)
