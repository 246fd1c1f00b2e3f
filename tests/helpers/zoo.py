"""Models of timm, torchvision and `transformers`, with seeded weights and inputs."""

import pytest
import torch
from torch import nn

TEXT = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"intermediate_size": 128, "vocab_size": 100}


def _images(size, batch=2):
    return torch.randn(batch, 3, size, size)


def _timm(name, size=64, **keywords):
    def make():
        return pytest.importorskip("timm").create_model(name, **keywords), {"x": _images(size)}

    return make


def _torchvision(name, size=64, argument="x", **keywords):
    def make():
        model = pytest.importorskip("torchvision").models.get_model(name, **keywords)
        return model, {argument: _images(size)}

    return make


def _tokens():
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    return {"input_ids": torch.randint(3, 100, (2, 12)), "attention_mask": mask.long()}


def _transformers(name, inputs=_tokens, part=None, **settings):
    def make():
        kind = getattr(pytest.importorskip("transformers"), name)
        model = kind(kind.config_class(**settings))
        return getattr(model, part) if part else model, inputs()

    return make


def _pixels(size=64):
    return lambda: {"pixel_values": _images(size)}


MODELS = {
    "timm resnet18": _timm("resnet18"),
    "timm mobilenetv3": _timm("mobilenetv3_small_100"),
    "timm efficientnet": _timm("tf_efficientnet_lite0"),
    "timm convnextv2": _timm("convnextv2_atto"),
    "timm regnety": _timm("regnety_002"),
    "timm vit": _timm("vit_tiny_patch16_224", img_size=64, depth=3),
    "timm swin": _timm("swin_tiny_patch4_window7_224", 112, img_size=112, depths=(2, 2, 1, 1)),
    "timm mixer": _timm("mixer_s16_224", img_size=64),
    "timm poolformer": _timm("poolformer_s12"),
    "torchvision squeezenet": _torchvision("squeezenet1_1"),
    "torchvision shufflenet": _torchvision("shufflenet_v2_x0_5"),
    "torchvision googlenet": _torchvision("googlenet", init_weights=False),
    "torchvision lraspp": _torchvision(
        "lraspp_mobilenet_v3_large", argument="input", weights_backbone=None
    ),
    "bert": _transformers("BertModel", **TEXT),
    "roberta": _transformers("RobertaForSequenceClassification", **TEXT),
    "deberta": _transformers("DebertaV2Model", **TEXT, relative_attention=True),
    "t5 encoder": _transformers(
        "T5EncoderModel", d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, vocab_size=100
    ),
    "gpt2": _transformers("GPT2LMHeadModel", **TEXT, use_cache=False),
    "llama": _transformers("LlamaModel", **TEXT, num_key_value_heads=2, use_cache=False),
    "clip text": _transformers("CLIPTextModel", **TEXT, eos_token_id=2, bos_token_id=1),
    "whisper encoder": _transformers(
        "WhisperModel",
        lambda: {"input_features": torch.randn(2, 80, 100)},
        "encoder",
        d_model=96,
        encoder_layers=2,
        decoder_layers=1,
        max_source_positions=50,
    ),
    "wav2vec2": _transformers(
        "Wav2Vec2Model", lambda: {"input_values": torch.randn(2, 8000)}, **TEXT, conv_dim=[32] * 7
    ),
    "segformer": _transformers("SegformerForSemanticSegmentation", _pixels(), depths=[1] * 4),
    "yolos": _transformers("YolosForObjectDetection", _pixels(), **TEXT, image_size=[96, 128]),
    "detr": _transformers(
        "DetrForObjectDetection",
        _pixels(),
        backbone_config={"model_type": "resnet", "depths": [1] * 4, "out_features": ["stage4"]},
        encoder_layers=1,
        decoder_layers=1,
    ),
}


def seeded(name, device):
    """Return a model for inference, and its keyword arguments."""
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():  # zeros and ones would hide faults
                parameter.add_(0.1 * torch.randn_like(parameter))
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.1), module.running_var.uniform_(0.5, 1.5)
    return model.to(device).eval(), {key: each.to(device) for key, each in inputs.items()}
