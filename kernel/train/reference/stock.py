"""Writes a tiny BERT and a tiny Llama with Hugging Face's transformers, and PyTorch's gradient of each parameter."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn

FOLDER = Path(__file__).parent / "stock"
SIZES = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
IDS = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]])
LABELS = torch.tensor([7, 2])


def write(name: str, model: nn.Module, loss: Callable[[], Tensor], config: dict[str, object]) -> None:
    # Norms start at 1 and biases at 0, which would hide mistakes.
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    model.eval()
    loss().backward()
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    save_file(dict(model.named_parameters()), FOLDER / name / "model.safetensors")
    save_file({key: it.grad for key, it in model.named_parameters()}, FOLDER / name / "gradients.safetensors")
    (FOLDER / name / "config.json").write_text(json.dumps(config) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, max_position_embeddings=64)
    bert = transformers.BertModel(config, add_pooling_layer=False)
    bert.embeddings.word_embeddings.padding_idx = None
    write("bert", bert, lambda: F.cross_entropy(bert(IDS, IDS != 0).last_hidden_state[:, 0], LABELS), config.to_dict())
    words = ["[PAD]", "[UNK]", "a", "good", "bad", "film"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(FOLDER / "bert/tokenizer.json"), pretty=False)

    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=1, max_position_embeddings=16)
    llama = transformers.LlamaForCausalLM(config)
    write("llama", llama, lambda: F.cross_entropy(llama(IDS).logits[:, -1], LABELS), config.to_dict())
