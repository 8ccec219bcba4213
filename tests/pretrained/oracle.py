"""ResNet and GPT-2 in PyTorch, as functions of the weights under their published names."""

import torch
from torch.nn import functional as F


def resnet(w, x, training=False, act=F.relu_, pool=lambda x: x.mean((2, 3)), dilated=()):
    """The stages in `dilated` double the dilation where the others have a stride of 2."""

    def normed(x, conv, norm, stride=1, dilation=1):
        weight = w[f"{conv}.weight"]
        names = "running_mean", "running_var", "weight", "bias"
        y = F.conv2d(x, weight, None, stride, weight.shape[-1] // 2 * dilation, dilation)
        return F.batch_norm(y, *(w[f"{norm}.{name}"] for name in names), training)

    x = F.max_pool2d(act(normed(x, "conv1", "bn1", 2)), 3, 2, 1)
    dilation = 1
    for stage in range(1, 5):
        for i in range(sum(k.startswith(f"layer{stage}") and "conv1" in k for k in w)):
            at, stride = f"layer{stage}.{i}.", 2 if stage > 1 and i == 0 else 1
            first = dilation
            if stage in dilated:
                stride, dilation = 1, dilation * stride
            is_bottleneck = f"{at}conv3.weight" in w
            steps = [(), (stride, first), ()] if is_bottleneck else [(stride, first), (1, dilation)]
            y = x
            for j, step in enumerate(steps, start=1):
                y = normed(act(y) if j > 1 else y, f"{at}conv{j}", f"{at}bn{j}", *step)
            if f"{at}downsample.0.weight" in w:
                x = normed(x, f"{at}downsample.0", f"{at}downsample.1", stride)
            x = act(y.add_(x))
    return F.linear(pool(x), w["fc.weight"], w["fc.bias"])


def gpt2(weights, ids, heads):
    w = {key.removeprefix("transformer."): tensor for key, tensor in weights.items()}

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    x = w["wte.weight"][ids] + w["wpe.weight"][torch.arange(ids.shape[1])]
    for i in range(sum(key.endswith("ln_1.weight") for key in w)):
        joined = dense(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
        q, k, v = joined.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + dense(mixed.transpose(1, 2).flatten(2), f"h.{i}.attn.c_proj")
        hidden = F.gelu(dense(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc"), approximate="tanh")
        x = x + dense(hidden, f"h.{i}.mlp.c_proj")
    return norm(x, "ln_f") @ w.get("lm_head.weight", w["wte.weight"]).T
