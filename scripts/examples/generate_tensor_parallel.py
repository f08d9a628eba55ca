"""Generates text with distilgpt2, each layer split among the ranks. It needs transformers.

ringcoll exec torchrun --standalone --nproc-per-node 2 scripts/examples/generate_tensor_parallel.py

It knows nothing of ringcoll. Each token takes 12 allreduces and an all-gather, all of them small.
"""

import time

import torch
import torch.distributed as dist
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, PROMPT, TOKENS = "distilbert/distilgpt2", "The ranks of a ring pass their chunks", 32


class Shard:
    """One rank's share of the attention heads, the perceptrons' columns and the vocabulary."""

    def __init__(self, model, group=None):
        self.group, self.body = group, model.transformer
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self.heads, rest = divmod(model.config.n_head, self.size)
        if rest:
            raise ValueError(f"{model.config.n_head} heads do not divide among {self.size} ranks")
        self.layers = [
            (
                self.columns(block.attn.c_attn, parts=3),
                self.own(block.attn.c_proj.weight, 0),
                self.columns(block.mlp.c_fc),
                self.own(block.mlp.c_proj.weight, 0),
            )
            for block in self.body.h
        ]
        self.words = self.own(self.body.wte.weight, 0)
        self.first_word = self.rank * -(-len(self.body.wte.weight) // self.size)

    def own(self, x, axis):
        return x.detach().chunk(self.size, axis)[self.rank].contiguous()

    def columns(self, layer, parts=1):
        bias, weight = layer.bias.chunk(parts), layer.weight.chunk(parts, -1)
        return [torch.cat([self.own(x, -1) for x in xs], -1) for xs in (bias, weight)]

    def total(self, x):
        if self.group:
            dist.all_reduce(x, group=self.group)
        return x

    def next_token(self, tokens, position, caches):
        x = self.body.wte.weight[tokens] + self.body.wpe.weight[position:][: len(tokens)]
        for block, layer, cache in zip(self.body.h, self.layers, caches):
            (attention_bias, attention), merge, (up_bias, up), down = layer
            qkv = torch.addmm(attention_bias, block.ln_1(x), attention)
            qkv = qkv.view(len(x), 3, self.heads, -1).permute(1, 2, 0, 3)
            cache[:] = [torch.cat([*cache, qkv[1:]], 2)]
            heads = functional.scaled_dot_product_attention(qkv[0], *cache[0], is_causal=len(x) > 1)
            x = x + self.total(heads.transpose(0, 1).flatten(1) @ merge) + block.attn.c_proj.bias
            hidden = functional.gelu(torch.addmm(up_bias, block.ln_2(x), up), approximate="tanh")
            x = x + self.total(hidden @ down) + block.mlp.c_proj.bias
        score, word = (self.words @ self.body.ln_f(x[-1])).max(0)
        best = [torch.stack([score, word + self.first_word]) for _ in range(self.size)]
        if self.group:
            dist.all_gather(best, best[self.rank].clone(), group=self.group)
        return int(max(best, key=lambda pair: pair[0])[1])

    @torch.no_grad()
    def generate(self, prompt):
        tokens, caches, done = list(prompt), [[] for _ in self.layers], 0
        for _ in range(TOKENS):
            new, done = self.next_token(tokens[done:], done, caches), len(tokens)
            tokens.append(new)
        return tokens


def load():
    """The model, its tokenizer and the prompt's tokens."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return AutoModelForCausalLM.from_pretrained(MODEL).eval(), tokenizer, tokenizer.encode(PROMPT)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model, tokenizer, prompt = load()
    shard = Shard(model, dist.group.WORLD)
    shard.generate(prompt)
    start, tokens = time.perf_counter(), shard.generate(prompt)
    if dist.get_rank() == 0:
        milliseconds = (time.perf_counter() - start) / TOKENS * 1e3
        print(
            f"{tokenizer.decode(tokens)!r}\n{milliseconds:.1f} ms a token on {shard.group.name()}"
        )
    dist.destroy_process_group()
