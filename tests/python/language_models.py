"""Tiny transformers, written in the ways that people write them. Each maps tokens to logits."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HEADS, LAYERS, CONTEXT = 23, 16, 4, 4, 8


class FusedAttention(nn.Module):
    """One projection for queries, keys and values, and sizes taken from the input."""

    def __init__(self, heads, dropout):
        super().__init__()
        self.n_head, self.n_embd = heads, WIDTH
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.drop = nn.Dropout(dropout)
        self.register_buffer("future", torch.ones(CONTEXT, CONTEXT).triu(1).bool())

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = (
            each.view(B, T, self.n_head, C // self.n_head).transpose(1, 2)
            for each in self.c_attn(x).split(self.n_embd, dim=2)
        )
        scores = (q @ k.mT / math.sqrt(k.size(-1))).masked_fill(self.future[:T, :T], -math.inf)
        mixed = (scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(B, T, C)
        return self.drop(self.c_proj(mixed))


class GPTBlock(nn.Module):
    def __init__(self, heads=HEADS, dropout=0.0):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = FusedAttention(heads, dropout)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(inplace=True), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self, layers=LAYERS, **options):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.h = nn.ModuleList(GPTBlock(**options) for _ in range(layers))
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.wte.weight = self.lm_head.weight

    def through_blocks(self, x):
        for block in self.h:
            x = block(x)
        return x

    def forward(self, tokens):
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        return self.lm_head(self.ln_f(self.through_blocks(x)))


class CheckpointedGPT(GPT):
    def through_blocks(self, x):
        for block in self.h:
            x = checkpoint(block, x, use_reentrant=False)
        return x


class GroupedAttention(nn.Module):
    def __init__(self, normed):
        super().__init__()
        self.n_heads, self.n_kv_heads, self.head_dim = HEADS, 2, WIDTH // HEADS
        self.wq, self.wo = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.wk, self.wv = (nn.Linear(WIDTH, WIDTH // 2, bias=False) for _ in range(2))
        self.q_norm = nn.RMSNorm(self.head_dim) if normed else nn.Identity()

    def forward(self, x, turns):
        def rotated(heads):
            pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns[:, None]).flatten(3).transpose(1, 2)

        q = self.q_norm(self.wq(x).unflatten(-1, (self.n_heads, self.head_dim)))
        k, v = (w(x).unflatten(-1, (self.n_kv_heads, self.head_dim)) for w in (self.wk, self.wv))
        mixed = F.scaled_dot_product_attention(
            rotated(q), rotated(k), v.transpose(1, 2), is_causal=True, enable_gqa=True
        )
        return self.wo(mixed.transpose(1, 2).flatten(2))


class LlamaBlock(nn.Module):
    def __init__(self, normed):
        super().__init__()
        self.attention = GroupedAttention(normed)
        self.w1, self.w3 = (nn.Linear(WIDTH, 24, bias=False) for _ in range(2))
        self.w2 = nn.Linear(24, WIDTH, bias=False)
        self.attention_norm, self.ffn_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)

    def forward(self, x, turns):
        x = x + self.attention(self.attention_norm(x), turns)
        h = self.ffn_norm(x)
        return x + self.w2(F.silu(self.w1(h)) * self.w3(h))


class Llama(nn.Module):
    def __init__(self, normed=False):
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleDict({str(i): LlamaBlock(normed) for i in range(LAYERS)})
        self.norm, self.output = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        angles = torch.outer(torch.arange(tokens.shape[1]), torch.tensor([1.0, 0.01]))
        x, turns = self.tok_embeddings(tokens), torch.polar(torch.ones_like(angles), angles)
        for layer in self.layers.values():
            x = layer(x, turns)
        return self.output(self.norm(x))


class Encoder(nn.Module):
    """torch's own layers, with both kinds of mask."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, dropout=0.0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, LAYERS), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        future = torch.ones(tokens.shape[1], tokens.shape[1]).triu(1).bool()
        padding = (tokens > 19) & (torch.arange(tokens.shape[1]) > 0)
        return self.head(self.encoder(self.embed(tokens), future, padding))


class Translator(nn.Module):
    """Two stacks, cross-attention, and sequences in the first dimension."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.transformer = nn.Transformer(WIDTH, HEADS, 2, 2, 32, dropout=0.0)

    def forward(self, tokens):
        x = self.embed(tokens.T)
        causal = self.transformer.generate_square_subsequent_mask(len(x))
        return self.head(self.transformer(x[:3], x, tgt_mask=causal)).transpose(0, 1)


def sequential():
    blocks = [GPTBlock() for _ in range(3)]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


def transformers_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": CONTEXT}
    exact = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id"), 0)
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=VOCABULARY, eos_token_id=0, initializer_range=0.3, **sizes, **exact)
    )


def transformers_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.3, **sizes, **heads)
    )


def loss_of(model, tokens):
    logits = model(tokens[:, :-1])
    logits = getattr(logits, "logits", logits)
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def batch(step, size=8):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (size, CONTEXT + 1), generator=generator)
