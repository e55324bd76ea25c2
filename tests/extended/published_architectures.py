"""Published architectures from timm, torchvision and Transformers, in small configurations. Nothing is downloaded.

`build(name)` gives a seeded module, `example(name, batch)` its inputs by argument name, and `Positional(module, names)`
a module that takes them in order and returns a tuple of tensors, as the TorchScript exporter needs.
"""

# ruff: noqa: E501  (one row of the table for each architecture)

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

CLASSES, VOCABULARY, TOKENS, WIDTH = 5, 64, 11, 16


@dataclass(frozen=True)
class Architecture:
    library: str
    task: str
    module: Callable[[], nn.Module]
    inputs: Callable[[int], dict[str, torch.Tensor]]


def floats(name, *shape):
    return lambda batch: {name: torch.randn(batch, *shape)}


def images(size, name="x"):
    return floats(name, 3, size, size)


def tokens(batch):
    """Rows of different lengths, padded with the id 0."""
    mask = (torch.arange(TOKENS) < TOKENS - 2 * (torch.arange(batch)[:, None] % 4)).long()
    return {"input_ids": torch.randint(3, VOCABULARY, (batch, TOKENS)) * mask, "attention_mask": mask}


def with_decoder(inputs):
    return lambda batch: {**inputs(batch), "decoder_input_ids": torch.randint(3, VOCABULARY, (batch, 7))}


def from_timm(name, size=64, **options):
    def module():
        import timm

        return timm.create_model(name, num_classes=CLASSES, **options)

    return Architecture("timm", "classification", module, images(size))


def from_timm_class(name, **options):
    def module():
        import timm

        return getattr(timm.models, name)(num_classes=CLASSES, **options)

    return Architecture("timm", "classification", module, images(64))


def from_torchvision(task, module, inputs):
    def imported():
        import torchvision

        return module(torchvision.models)

    return Architecture("torchvision", task, imported, inputs)


def from_transformers(task, name, inputs, **options):
    """An option that is a function is called with the library, to make a nested configuration."""

    def module():
        import transformers

        kind = getattr(transformers, name)
        settings = {key: value(transformers) if callable(value) else value for key, value in options.items()}
        return kind(kind.config_class(**settings))

    return Architecture("transformers", task, module, inputs)


class DenseHeads(nn.Module):
    """The part of a one-stage detector that trains: everything between resizing and non-maximum suppression."""

    def __init__(self, detector):
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, x):
        return self.head(list(self.backbone(x).values()))


class RegionHeads(nn.Module):
    """The second stage of a Faster R-CNN, for given boxes: RoiAlign, then a class and a box for each."""

    def __init__(self, detector):
        super().__init__()
        self.backbone, self.head, self.predictor = (
            detector.backbone,
            detector.roi_heads.box_head,
            detector.roi_heads.box_predictor,
        )

    def forward(self, x, boxes):
        from torchvision.ops import roi_align

        image = torch.arange(x.shape[0], dtype=boxes.dtype)[:, None, None].expand(-1, boxes.shape[1], 1)
        regions = torch.cat([image, boxes], -1).flatten(0, 1)
        pooled = roi_align(self.backbone(x)["0"], regions, 7, spatial_scale=0.25, sampling_ratio=2)
        return tuple(y.reshape(x.shape[0], boxes.shape[1], -1) for y in self.predictor(self.head(pooled)))


def images_and_boxes(batch):
    corners = 30 * torch.rand(batch, 4, 2)
    return {**images(64)(batch), "boxes": torch.cat([corners, corners + 4 + 30 * torch.rand(batch, 4, 2)], -1)}


def small_resnet(models, **options):
    """Ten layers, with the stages and widths of ResNet-18."""
    return models.resnet.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=CLASSES, **options)


def pyramid(models, layers=(2, 3, 4)):
    """A backbone as the published detectors have it: frozen BatchNorm, and a first stage that does not train."""
    from torchvision.ops import FrozenBatchNorm2d

    resnet = small_resnet(models, norm_layer=FrozenBatchNorm2d)
    for frozen in (resnet.conv1, resnet.layer1):
        frozen.requires_grad_(False)
    returned = {f"layer{layer}": str(index) for index, layer in enumerate(layers)}
    return models.detection.backbone_utils.BackboneWithFPN(resnet, returned, [32 << layer for layer in layers], 32)


def deeplab(models):
    backbone = models._utils.IntermediateLayerGetter(small_resnet(models), {"layer2": "out"})
    return models.segmentation.DeepLabV3(backbone, models.segmentation.deeplabv3.DeepLabHead(128, CLASSES, (2, 4)))


def video_resnet(models):
    video = models.video.resnet
    return video.VideoResNet(video.BasicBlock, [video.Conv2Plus1D] * 4, [1] * 4, video.R2Plus1dStem, CLASSES)


def resnet_backbone(transformers, stages=(4,)):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
    return transformers.ResNetConfig(**sizes, out_indices=list(stages))


ENCODER = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 2 * WIDTH}
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**ENCODER, **TEXT, "num_key_value_heads": 1, "max_position_embeddings": 64}
SEQ2SEQ = {
    "d_model": WIDTH,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 2 * WIDTH for side in ("encoder", "decoder")},
}
WAVE = {
    **ENCODER,
    "conv_dim": (8, 8),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "vocab_size": 12,
}
LABELS = {"num_labels": CLASSES}
PIXELS = images(64, "pixel_values")
SERIES = {"num_input_channels": 3, "context_length": 32, "prediction_length": 8, "patch_length": 8, "patch_stride": 8}

# fmt: off
PUBLISHED = {
    "resnet10t": from_timm("resnet10t", channels=(16, 16, 32, 32)),
    "mobilenetv3": from_timm("mobilenetv3_small_050"),
    "mobilenetv4": from_timm("mobilenetv4_conv_small_035"),
    "efficientnet": from_timm("test_efficientnet", pad_type="same", drop_path_rate=0.2),
    "convnextv2": from_timm("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 16, 16, 32), drop_path_rate=0.1),
    "nfnet": from_timm("test_nfnet"),
    "vit": from_timm("vit_tiny_patch16_224", img_size=64, embed_dim=24, depth=2, attn_drop_rate=0.1),
    "deit_distilled": from_timm("deit_tiny_distilled_patch16_224", img_size=64, embed_dim=24, depth=2),
    "beit": from_timm("beit_base_patch16_224", img_size=64, embed_dim=24, depth=2, num_heads=2),
    "eva02": from_timm("eva02_tiny_patch14_224", 56, img_size=56, embed_dim=24, depth=2),
    "swin": from_timm("swin_tiny_patch4_window7_224", img_size=64, embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=4),
    "swinv2": from_timm("swinv2_tiny_window8_256", img_size=64, embed_dim=8, depths=(2, 1), num_heads=(1, 2), window_size=4),
    "levit": from_timm("levit_128s", img_size=64, embed_dim=(32, 32, 32), key_dim=8, depth=(1, 1, 1), num_heads=(2, 2, 2)),
    "poolformer": from_timm_class("MetaFormer", depths=(1, 1, 1, 1), dims=(8, 16, 16, 32), layer_scale_init_values=0.1),
    "mlp_mixer": from_timm_class("MlpMixer", img_size=64, embed_dim=16, num_blocks=2),
    "xcit": from_timm("xcit_nano_12_p16_224", img_size=64, embed_dim=32, depth=1),
    "shufflenet_v2": from_torchvision("classification", lambda models: models.ShuffleNetV2([2, 2, 2], [8, 16, 32, 32, 32], CLASSES), images(64)),
    "densenet": from_torchvision("classification", lambda models: models.DenseNet(4, (2, 2), 8, drop_rate=0.1, num_classes=CLASSES), images(32)),
    "squeezenet": from_torchvision("classification", lambda models: models.squeezenet1_1(num_classes=CLASSES), images(64)),
    "swin_torchvision": from_torchvision("classification", lambda models: models.SwinTransformer([4, 4], 8, [2, 1], [1, 2], [4, 4], num_classes=CLASSES), images(32)),
    "r2plus1d": from_torchvision("video", video_resnet, floats("x", 3, 4, 32, 32)),
    "lraspp": from_torchvision("segmentation", lambda models: models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=CLASSES), images(64, "input")),
    "deeplabv3": from_torchvision("segmentation", deeplab, images(48)),
    "retinanet": from_torchvision("detection", lambda models: DenseHeads(models.detection.RetinaNet(pyramid(models), CLASSES)), images(64)),
    "fcos": from_torchvision("detection", lambda models: DenseHeads(models.detection.FCOS(pyramid(models), CLASSES)), images(128)),
    "faster_rcnn": from_torchvision("detection", lambda models: RegionHeads(models.detection.FasterRCNN(pyramid(models, (1, 2, 3, 4)), CLASSES)), images_and_boxes),
    "detr": from_transformers("detection", "DetrForObjectDetection", PIXELS, **SEQ2SEQ, **LABELS, num_queries=6, backbone_config=resnet_backbone),
    "deformable_detr": from_transformers("detection", "DeformableDetrForObjectDetection", PIXELS, **SEQ2SEQ | {"d_model": 64, "decoder_layers": 2}, **LABELS, num_queries=6, num_feature_levels=2, backbone_config=lambda library: resnet_backbone(library, (2, 3))),
    "yolos": from_transformers("detection", "YolosForObjectDetection", PIXELS, **ENCODER, **LABELS, image_size=[48, 80], num_detection_tokens=6),
    "segformer": from_transformers("segmentation", "SegformerForSemanticSegmentation", PIXELS, **LABELS, depths=[1, 1, 1, 1], hidden_sizes=[8, 8, 16, 16], num_attention_heads=[1, 1, 2, 2], decoder_hidden_size=WIDTH),
    "dinov2": from_transformers("classification", "Dinov2ForImageClassification", PIXELS, **LABELS, hidden_size=WIDTH, num_hidden_layers=2, num_attention_heads=2, image_size=96, patch_size=16),
    "clip_vision": from_transformers("encoder", "CLIPVisionModelWithProjection", PIXELS, **ENCODER, image_size=64, patch_size=16, projection_dim=8),
    "wav2vec2": from_transformers("speech", "Wav2Vec2ForCTC", floats("input_values", 400), **WAVE),
    "wavlm": from_transformers("speech", "WavLMForSequenceClassification", floats("input_values", 400), **WAVE, **LABELS, classifier_proj_size=8),
    "wav2vec2_conformer": from_transformers("speech", "Wav2Vec2ConformerForCTC", floats("input_values", 400), **WAVE, conv_depthwise_kernel_size=5, max_source_positions=128),
    "whisper": from_transformers("speech", "WhisperForConditionalGeneration", with_decoder(floats("input_features", 8, 40)), **SEQ2SEQ, **TEXT, decoder_start_token_id=1, num_mel_bins=8, max_source_positions=20, max_target_positions=32),
    "audio_spectrogram_transformer": from_transformers("speech", "ASTForAudioClassification", floats("input_values", 46, 26), **ENCODER, **LABELS, max_length=46, num_mel_bins=26),
    "bert": from_transformers("encoder", "BertForMaskedLM", tokens, **ENCODER, **TEXT),
    "roberta": from_transformers("encoder", "RobertaForSequenceClassification", tokens, **ENCODER, **TEXT, **LABELS),
    "distilbert": from_transformers("encoder", "DistilBertForTokenClassification", tokens, **TEXT, **LABELS, dim=WIDTH, n_layers=2, n_heads=2, hidden_dim=2 * WIDTH),
    "albert": from_transformers("encoder", "AlbertForQuestionAnswering", tokens, **ENCODER, **TEXT, embedding_size=8),
    "deberta_v2": from_transformers("encoder", "DebertaV2ForSequenceClassification", tokens, **ENCODER, **TEXT, **LABELS, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8, pooler_hidden_size=WIDTH),
    "modernbert": from_transformers("encoder", "ModernBertForSequenceClassification", tokens, **ENCODER, **TEXT, **LABELS, cls_token_id=1, sep_token_id=2, local_attention=4),
    "gpt2": from_transformers("decoder", "GPT2LMHeadModel", tokens, **TEXT, n_embd=WIDTH, n_layer=2, n_head=2, n_positions=64),
    "llama": from_transformers("decoder", "LlamaForCausalLM", tokens, **DECODER),
    "qwen3": from_transformers("decoder", "Qwen3ForCausalLM", tokens, **DECODER, head_dim=8, tie_word_embeddings=True),
    "gemma2": from_transformers("decoder", "Gemma2ForCausalLM", tokens, **DECODER, head_dim=8, sliding_window=6),
    "bloom": from_transformers("decoder", "BloomForCausalLM", tokens, **TEXT, hidden_size=WIDTH, n_layer=2, n_head=2),
    "t5": from_transformers("seq2seq", "T5ForConditionalGeneration", with_decoder(tokens), **TEXT, d_model=WIDTH, d_kv=8, d_ff=2 * WIDTH, num_layers=1, num_heads=2),
    "bart": from_transformers("seq2seq", "BartForConditionalGeneration", with_decoder(tokens), **SEQ2SEQ, **TEXT, max_position_embeddings=64),
    "marian": from_transformers("seq2seq", "MarianMTModel", with_decoder(tokens), **SEQ2SEQ, **TEXT, decoder_start_token_id=1, max_position_embeddings=64),
    "patchtst": from_transformers("time series", "PatchTSTForPrediction", floats("past_values", 32, 3), **SERIES, d_model=WIDTH, num_hidden_layers=1, num_attention_heads=2, ffn_dim=2 * WIDTH),
    "patchtsmixer": from_transformers("time series", "PatchTSMixerForPrediction", floats("past_values", 32, 3), **SERIES, d_model=WIDTH, num_layers=1),
}
# fmt: on


def build(name):
    """The network in evaluation mode, with no two parameters or statistics alike, as after training."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        module = PUBLISHED[name].module().eval()
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter += 0.02 * torch.randn_like(parameter)
        for key, buffer in module.named_buffers():
            if key.endswith("running_var"):
                buffer += torch.rand_like(buffer)
            elif key.endswith("running_mean"):
                buffer += 0.05 * torch.randn_like(buffer)
    return module


def example(name, batch, seed=0):
    """NumPy inputs, by the names of `forward`'s arguments."""
    with torch.random.fork_rng():
        torch.manual_seed(100 * seed + batch)
        return {key: tensor.numpy() for key, tensor in PUBLISHED[name].inputs(batch).items()}


def tensors_of(outputs):
    """The tensors in what a module returns, in order. Caches are left out."""
    if isinstance(outputs, torch.Tensor):
        return [outputs]
    if isinstance(outputs, Mapping):
        outputs = list(outputs.values())
    if isinstance(outputs, list | tuple):
        return [tensor for part in outputs for tensor in tensors_of(part)]
    return []


class Positional(nn.Module):
    """Takes the inputs called `names` in order, and returns a tuple. Its parameters' names start with `module.`."""

    def __init__(self, module, names):
        super().__init__()
        self.module, self.names = module, tuple(names)

    def forward(self, *inputs):
        return tuple(tensors_of(self.module(**dict(zip(self.names, inputs)))))
