"""Tiny models of four libraries, as those build them. Each has a loss on a random batch.

The libraries are imported when a model is built, since that takes seconds.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

VOCABULARY = 51


class Architecture(NamedTuple):
    library: str
    build: Callable
    #: Of the model and the rank. It draws its batch from torch's generator.
    loss: Callable


def tokens():
    return torch.randint(4, VOCABULARY - 2, (2, 8))


def image(size):
    return torch.randn(2, 3, size, size, dtype=torch.float64)


def text_loss(model, _):
    ids = tokens()
    return model(input_ids=ids, labels=ids).loss


def of_transformers(name, loss=text_loss, **settings):
    def build():
        import transformers

        cls = getattr(transformers, name)
        return cls(cls.config_class(**settings))

    return Architecture("transformers", build, loss)


def of_timm(name, size=32, **settings):
    def build():
        import timm

        return timm.create_model(name, num_classes=3, **settings).double()

    return Architecture("timm", build, lambda model, _: model(image(size)).tanh().mean())


def of_torchvision(build, size=32):
    def build_in_double():
        from torchvision import models

        return build(models).double()

    return Architecture("torchvision", build_in_double, lambda m, _: m(image(size)).tanh().mean())


def of_diffusers(name, inputs, **settings):
    def build():
        import diffusers

        return getattr(diffusers, name)(**settings)

    def loss(model, _):
        return model(torch.randn(2, 4, 8, 8), **inputs()).sample.square().mean()

    return Architecture("diffusers", build, loss)


def llava_loss(model, rank):
    """Only rank 0 has images."""
    ids = tokens()
    if rank > 0:
        return model(input_ids=ids, labels=ids).loss
    ids[:, :4] = VOCABULARY - 1
    return model(input_ids=ids, labels=ids, pixel_values=image(16).float()).loss


def timestep():
    return {"timestep": torch.randint(100, (2,))}


LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = LAYERS | TEXT | {"num_key_value_heads": 1}
VISION = LAYERS | {"image_size": 16, "patch_size": 8}
TWO_STACKS = TEXT | {
    "d_model": 16,
    "decoder_start_token_id": 1,
    **{
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {
            "layers": 2,
            "attention_heads": 2,
            "ffn_dim": 24,
            "layerdrop": 0.3,
        }.items()
    },
}
T5 = TEXT | {
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 24,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
WAVES = (
    LAYERS
    | TEXT
    | {
        "conv_dim": (8, 8),
        "conv_stride": (4, 2),
        "conv_kernel": (8, 3),
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
        "layerdrop": 0.4,
        "ctc_loss_reduction": "mean",
    }
)
UNET = {
    "sample_size": 8,
    "in_channels": 4,
    "out_channels": 4,
    "layers_per_block": 1,
    "block_out_channels": (8, 16),
    "norm_num_groups": 4,
}


def speech_loss(model, _):
    return model(torch.randn(2, 400), labels=tokens()).loss


ARCHITECTURES = {
    # Decoders and encoders
    "GPT-2": of_transformers("GPT2LMHeadModel", n_embd=16, n_layer=2, n_head=2, **TEXT),
    "Llama": of_transformers("LlamaForCausalLM", **DECODER),
    "Qwen3": of_transformers("Qwen3ForCausalLM", head_dim=8, **DECODER),
    "Gemma 2": of_transformers("Gemma2ForCausalLM", head_dim=8, **DECODER),
    "Phi-3": of_transformers("Phi3ForCausalLM", **DECODER),
    "OPT": of_transformers(
        "OPTForCausalLM", ffn_dim=24, word_embed_proj_dim=8, layerdrop=0.3, **LAYERS, **TEXT
    ),
    "Mamba": of_transformers(
        "MambaForCausalLM", hidden_size=16, state_size=4, num_hidden_layers=2, **TEXT
    ),
    "BERT": of_transformers("BertForMaskedLM", **LAYERS, **TEXT),
    "ALBERT": of_transformers(
        "AlbertForMaskedLM", embedding_size=8, num_hidden_groups=2, **LAYERS, **TEXT
    ),
    "DeBERTa-v2": of_transformers(
        "DebertaV2ForMaskedLM",
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        **LAYERS,
        **TEXT,
    ),
    # Encoder-decoders
    "T5": of_transformers("T5ForConditionalGeneration", **T5),
    "BART": of_transformers("BartForConditionalGeneration", **TWO_STACKS),
    "M2M100": of_transformers("M2M100ForConditionalGeneration", **TWO_STACKS),
    # Mixtures of experts
    "Mixtral": of_transformers(
        "MixtralForCausalLM", num_local_experts=4, output_router_logits=True, **DECODER
    ),
    "Qwen3-MoE": of_transformers(
        "Qwen3MoeForCausalLM",
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=8,
        head_dim=8,
        **DECODER,
    ),
    "Switch Transformers": of_transformers(
        "SwitchTransformersForConditionalGeneration",
        num_decoder_layers=2,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
        num_experts=16,
        **T5,
    ),
    # Vision and language
    "LLaVA": of_transformers(
        "LlavaForConditionalGeneration",
        llava_loss,
        vision_config=VISION | {"model_type": "clip_vision_model"},
        text_config=DECODER | {"model_type": "llama"},
        image_token_index=VOCABULARY - 1,
    ),
    "CLIP": of_transformers(
        "CLIPModel",
        lambda model, _: model(tokens(), image(16).float(), return_loss=True).loss,
        vision_config=VISION,
        text_config=LAYERS | TEXT,
        projection_dim=8,
    ),
    "SigLIP": of_transformers(
        "SiglipModel",
        lambda model, _: model(tokens(), image(16).float(), return_loss=True).loss,
        vision_config=VISION,
        text_config=LAYERS | TEXT,
    ),
    # Speech
    "Wav2Vec2": of_transformers("Wav2Vec2ForCTC", speech_loss, **WAVES),
    "WavLM": of_transformers("WavLMForCTC", speech_loss, **WAVES),
    "Whisper": of_transformers(
        "WhisperForConditionalGeneration",
        lambda model, _: model(torch.randn(2, 8, 20), labels=tokens()).loss,
        num_mel_bins=8,
        max_source_positions=10,
        **TWO_STACKS,
    ),
    # Diffusion
    "UNet2D": of_diffusers(
        "UNet2DModel",
        timestep,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **UNET,
    ),
    "Stable Diffusion's UNet": of_diffusers(
        "UNet2DConditionModel",
        lambda: timestep() | {"encoder_hidden_states": torch.randn(2, 3, 8)},
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        **UNET,
    ),
    "AutoencoderKL": of_diffusers(
        "AutoencoderKL",
        lambda: {"sample_posterior": True},
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **UNET,
    ),
    "DiT": of_diffusers(
        "DiTTransformer2DModel",
        lambda: timestep() | {"class_labels": torch.randint(5, (2,))},
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=2,
        sample_size=8,
        num_embeds_ada_norm=5,
    ),
    "Stable Diffusion 3": of_diffusers(
        "SD3Transformer2DModel",
        lambda: (
            timestep()
            | {
                "encoder_hidden_states": torch.randn(2, 3, 8),
                "pooled_projections": torch.randn(2, 8),
            }
        ),
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        caption_projection_dim=16,
        pooled_projection_dim=8,
    ),
    # Images
    "ViT": of_timm("vit_tiny_patch16_224", img_size=32, embed_dim=12, depth=2, drop_path_rate=0.2),
    "EVA-02": of_timm("eva02_tiny_patch14_224", 28, img_size=28, embed_dim=24, depth=2),
    "ConvNeXt": of_timm("convnext_atto", depths=(1, 2, 1, 1), dims=(8, 8, 16, 16)),
    "EfficientNet": of_timm("test_efficientnet", 64),
    "NFNet": of_timm("test_nfnet", 64),
    "ResNet": of_torchvision(
        lambda models: models.ResNet(models.resnet.BasicBlock, [2, 1, 1, 1], 3), 64
    ),
    "DenseNet": of_torchvision(
        lambda models: models.DenseNet(4, (2, 2), 8, num_classes=3, memory_efficient=True)
    ),
    "MobileNetV2": of_torchvision(lambda models: models.MobileNetV2(3, 0.25), 64),
    "Swin": of_torchvision(
        lambda models: models.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [4, 4], num_classes=3)
    ),
}
