"""What the fast path is compared with. It needs only torch, as the GPU tests do."""

import torch


def plain_logp(model, completion, temperature=1.0):
    """The oracle: one unpadded sequence through transformers. Gives [tokens, vocabulary]."""
    ids = torch.tensor([[*completion.prompt, *completion.ids]], device=model.device)
    logits = model(ids, use_cache=False).logits[0, len(completion.prompt) - 1 : -1]
    # In fp32, torch's log_softmax drops enough of a real vocabulary's tail to move gradients by 1e-4.
    return (logits.double() / temperature).log_softmax(-1).float()


def drawn_logp(model, completion):
    """The same, for the completion's own tokens."""
    return plain_logp(model, completion)[range(len(completion.ids)), completion.ids]
