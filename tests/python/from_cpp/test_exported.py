"""Models that Python has exported train from C++ as they do in Python."""

import copy

import pytest
import torch
from torch import nn

from files_job import export, result_of, run_cases


def llama():
    import peft
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
        attention_dropout=0.1,
        initializer_range=0.2,
    )
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=4,
        lora_dropout=0.1,
        target_modules=["q_proj"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    model.get_input_embeddings().requires_grad_(True)
    return model, lambda rows, size: {"input_ids": torch.randint(50, (rows, size))}, "layers.1"


def bert():
    import transformers

    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.2,
        attn_implementation="eager",
    )

    def batch(rows, size):
        mask = (torch.arange(size) < size - torch.arange(rows)[:, None]).long()
        return {"input_ids": torch.randint(50, (rows, size)), "attention_mask": mask}

    return transformers.BertForSequenceClassification(config), batch, "encoder.layer.1"


def resnet():
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[2, 2], layer_type="basic"
    )
    return (
        transformers.ResNetForImageClassification(config),
        lambda rows, _: {"pixel_values": torch.randn(rows, 3, 24, 24)},
        "stages.1",
    )


def train(model, batches):
    """As DDP does. Returns each rank's losses."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = [[], []]
    for step, of_ranks in enumerate(batches):
        for rank, batch in enumerate(of_ranks):
            buffers = copy.deepcopy(list(model.buffers()))
            torch.manual_seed(10 * step + rank)
            loss = model(**batch)[0].square().mean()
            (loss / 2).backward()
            losses[rank].append(loss.item())
            for buffer, of_rank_0 in zip(model.buffers(), buffers if rank else (), strict=False):
                buffer.copy_(of_rank_0)
        optimizer.step()
        optimizer.zero_grad()
    return losses


def flat(batches):
    return [[list(batch.values()) for batch in of_ranks] for of_ranks in batches]


@pytest.mark.parametrize("build", [llama, bert, resnet])
def test_a_model_trains_and_evaluates_as_in_python(build, tmp_path):
    torch.manual_seed(0)
    model, batch, block = build()
    dynamic = (0,) if build is resnet else (0, 1)
    path = export(model.train(), tmp_path / "model.pt2", dynamic=dynamic, **batch(2, 6))
    batches = [[batch(3 + rank, 5 + step) for rank in range(2)] for step in range(3)]
    held_out = batch(1, 9)
    common = {"path": path, "batches": flat(batches), "evaluate": list(held_out.values())}
    variants = ["", "recompute", "bf16", "autocast", "accelerator", "bf16 recompute"]
    cases = {name: common | dict.fromkeys(name.split(), True) for name in variants}
    results = run_cases(tmp_path, cases)
    assert [each["error"] for ranks in results.values() for each in ranks if "error" in each] == []

    losses = train(model, batches)
    plain = results[""][0]
    assert [each["losses"] for each in results[""]] == [pytest.approx(x, 1e-4) for x in losses]
    torch.testing.assert_close(plain["state"], dict(model.state_dict()), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        plain["outputs"][0], model.eval()(**held_out)[0], atol=1e-4, rtol=1e-4
    )
    assert plain["parameters"] == len(list(model.parameters()))
    assert block in plain["units"]
    for first, second in [("", "recompute"), ("bf16", "bf16 recompute")]:
        torch.testing.assert_close(
            results[first][0]["state"], results[second][0]["state"], atol=0, rtol=0
        )
    for name in ("bf16", "autocast"):
        assert results[name][0]["losses"][0] == pytest.approx(losses[0][0], 0.1)
        assert results[name][0]["losses"][0] != plain["losses"][0]
    assert results["bf16"][0]["outputs"][0].dtype == torch.bfloat16
    assert results["accelerator"][0]["losses"][0] == pytest.approx(losses[0][0], 0.5)


def test_a_bf16_policy_is_as_precise_as_in_python(tmp_path):
    torch.manual_seed(0)
    model, batch, _ = llama()
    inputs = batch(2, 300)
    path = export(model.train(), tmp_path / "model.pt2", **inputs)
    exact = model.eval()(**inputs)[0]
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    result = result_of(tmp_path, path=path, bf16=True, evaluate=list(inputs.values()))
    ours, pythons = ((x - exact).abs().mean() for x in (result["outputs"][0], model(**inputs)[0]))
    assert ours.item() == pytest.approx(pythons.item(), 0.1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).tanh()


class Regions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x, scale=3):
        with torch.no_grad():
            x = self.layers[0](x)
        with torch.autocast("cpu", torch.bfloat16):
            x = self.layers[1](x)
            with torch.autocast("cpu", enabled=False):
                x = self.layers[2](x.float())
        x = self.norm(self.layers[1](x) @ self.layers[3].linear.weight)
        half = x.shape[0] // 2
        left, right = x.clamp(max=float("inf")).chunk(2, dim=1)
        mixed = left[:half].sum(0) * half / scale + right.max(0).values + torch.tensor([1.0, 2.0])
        return self.layers[3](x)[:, :2] * mixed, None, x.shape[0]


def test_regions_sizes_and_weights_that_others_read(tmp_path):
    torch.manual_seed(0)
    model = Regions()
    path = export(model, tmp_path / "model.pt2", torch.randn(6, 4), 3, dynamic=(0,))
    batches = [[{"x": torch.randn(5 + step + rank, 4)} for rank in range(2)] for step in range(2)]
    x = torch.randn(7, 4)
    result = result_of(tmp_path, path=path, batches=flat(batches), evaluate=[x], recompute=True)
    train(model, batches)
    torch.testing.assert_close(result["state"], dict(model.state_dict()))
    torch.testing.assert_close(result["outputs"][0], model.eval()(x)[0], atol=1e-4, rtol=1e-4)
    assert result["outputs"][1:] == [None, 7]
    assert "layers.2" in result["units"]


def test_a_decomposed_graph_updates_its_buffers(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    x = torch.randn(5, 4)
    torch.export.save(torch.export.export(model, (x,)).run_decompositions({}), tmp_path / "m.pt2")
    result = result_of(tmp_path, path=tmp_path / "m.pt2", batches=[[[x], [x]]], evaluate=[x])
    model(x)
    torch.testing.assert_close(result["state"]["1.running_var"], model[1].running_var)
    assert result["state"]["1.num_batches_tracked"] == 1


class Noise(Layer):
    def forward(self, x):
        return self.linear(x) + (torch.randn_like(x) if self.training else 1)


def test_no_mode_is_taken_for_the_other(tmp_path):
    model, x = Noise(), torch.randn(3, 4)
    noisy = export(model, tmp_path / "train.pt2", x)
    quiet = export(model.eval(), tmp_path / "eval.pt2", x)
    idle = export(nn.Sequential(Layer(), nn.Dropout(0.5)).eval(), tmp_path / "idle.pt2", x)
    batches = [[[x], [x]]]
    cases = {
        "refused": {"path": noisy, "evaluate": [x]},
        "both": {"path": noisy, "evaluation": quiet, "batches": batches, "evaluate": [x]},
        "other": {"path": noisy, "evaluation": idle},
        "idle": {"path": idle, "train": True, "batches": batches},
    }
    results = {name: ranks[0] for name, ranks in run_cases(tmp_path, cases).items()}
    assert "randn_like" in results["refused"]["error"]
    model.load_state_dict(results["both"]["state"])
    torch.testing.assert_close(results["both"]["outputs"][0], model(x))
    assert "has no '0.linear.weight'" in results["other"]["error"]
    assert "exported in eval mode" in results["idle"]["error"]


class Queue(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(5, 4), persistent=False)

    def forward(self, x):
        self.queue[:3] = x
        return self.linear(x)


class Tracker(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(4))
        self.register_buffer("table", torch.ones(4), persistent=False)

    def forward(self, x):
        if self.training:
            self.running_mean.mul_(0.9).add_(x.mean(0), alpha=0.1)
        copies = self.table.expand(3, 4).contiguous().add_(x) + self.table.double().mul_(2).float()
        return self.linear(x - self.running_mean) + copies + self.table[:].unsqueeze_(0)


def test_eval_mode_writes_to_no_buffer_through_a_view(tmp_path):
    model, x = Tracker(), torch.randn(3, 4)
    queue = export(Queue(), tmp_path / "queue.pt2", x)
    cases = {
        "refused": {"path": queue, "evaluate": [x]},
        "saved": {"path": queue, "batches": [[[x], [x]]]},
        "skipped": {"path": export(model, tmp_path / "tracker.pt2", x), "evaluate": [x]},
    }
    results = {name: ranks[0] for name, ranks in run_cases(tmp_path, cases).items()}
    assert "writes to a buffer" in results["refused"]["error"]
    torch.testing.assert_close(results["saved"]["state"]["queue"][:3], x)
    torch.testing.assert_close(results["skipped"]["outputs"][0], model.eval()(x))
    assert "table" not in results["skipped"]["state"]


def test_a_model_exported_on_the_meta_device_is_filled_by_a_load(tmp_path):
    def build():
        return nn.Sequential(Layer(), Layer())

    model, x = build(), torch.randn(3, 4)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    with torch.device("meta"):
        path = export(build(), tmp_path / "model.pt2", torch.empty(3, 4))
    result = result_of(tmp_path, path=path, pretrained=tmp_path / "weights.pt", evaluate=[x])
    torch.testing.assert_close(result["outputs"][0], model(x))
    assert "never filled" in result_of(tmp_path, path=path, evaluate=[x])["error"]


class Masked(Layer):
    def forward(self, x):
        y = self.linear(x)
        lowest, hides = torch.finfo(y.dtype).min, x < 99
        masks = [
            y.masked_fill(hides, lowest),
            torch.where(hides, lowest, y),
            torch.where(hides, torch.tensor(lowest), y),
        ]
        return sum(nn.functional.scaled_dot_product_attention(y, y, y, mask) for mask in masks)


@pytest.mark.parametrize("precision", ["bf16", "autocast"])
def test_the_lowest_number_of_a_mask_stays_finite(precision, tmp_path):
    model, x = Masked(), torch.randn(1, 1, 4, 4)
    path = export(model, tmp_path / "model.pt2", x)
    result = result_of(tmp_path, path=path, batches=[[[x], [x]]], **{precision: True})
    assert result["losses"] == [pytest.approx(model(x).square().mean().item(), 0.03)]
