"""Tiny real models and tokenizers."""

import copy

import torch
from transformers import AutoConfig, AutoModel, BertTokenizer

from maxpoolbert import MaxPoolBertConfig, MaxPoolBertForSequenceClassification
from packing_maxpoolbert import packable_layers

PACKED_FAMILIES = ["bert", "roberta", "xlm-roberta", "electra", "distilbert"]
FAMILIES = [*PACKED_FAMILIES, "mpnet", "deberta-v2", "albert", "modernbert"]
GOOD = ["good", "great", "fine", "nice"]
BAD = ["bad", "awful", "poor", "dull"]
FILLER = ["the", "a", "film", "was", "very", "plot", "and", "it", "is", "so", "story", "cast", "really", "quite"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *FILLER, *"abcdefghij.,", "spare", "##s"]
VOCABULARY = list(dict.fromkeys(VOCABULARY))


def backbone_config(family="bert", **changes):
    sizes = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 64, "initializer_range": 0.1}
    sizes |= {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
    sizes |= {"hidden_dim": 48} if family == "distilbert" else {"intermediate_size": 48}
    extras = {
        "electra": {"embedding_size": 16},
        "albert": {"embedding_size": 16},
        "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False},
        "modernbert": {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3},
    }
    return AutoConfig.for_model(family, **sizes | extras.get(family, {}) | changes)


def tokenizer():
    return BertTokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)}, model_max_length=64)


def save_backbone(folder, family="bert", **changes):
    torch.manual_seed(0)
    AutoModel.from_config(backbone_config(family, **changes)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def classifier(family="bert", **options):
    """A model whose biases and norms are random too, so that leaving one out changes the result."""
    torch.manual_seed(0)
    config = MaxPoolBertConfig(backbone_config(family), **{"num_labels": 3, **options})
    model = MaxPoolBertForSequenceClassification(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return model.eval()


def batch(model, lengths=(9, 3, 14, 1), side="right", extra=0):
    generator = torch.Generator().manual_seed(1)
    width = max(lengths) + extra
    ids = torch.full((len(lengths), width), model.config.backbone_config.pad_token_id)
    mask = torch.zeros_like(ids)
    for row, length in enumerate(lengths):
        span = slice(0, length) if side == "right" else slice(width - length, width)
        ids[row, span] = torch.randint(5, len(VOCABULARY), (length,), generator=generator)
        mask[row, span] = 1
    return {"input_ids": ids, "attention_mask": mask}


def stock_twin(model):
    """A hook on the backbone is a call that the packed path cannot serve."""
    twin = copy.deepcopy(model)
    twin.backbone.register_forward_pre_hook(lambda *_: None)
    assert packable_layers(model.backbone)
    assert packable_layers(twin.backbone) is None
    return twin


def logits_and_gradients(model, inputs):
    output = model(**inputs, labels=torch.arange(len(inputs["input_ids"]), device=model.device) % 3)
    output.loss.backward()
    return output.logits, {name: value.grad for name, value in model.named_parameters() if value.requires_grad}
