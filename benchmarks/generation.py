"""One 50 x 14 ALOHA chunk from one language model, after the prefill: by tokens, in one pass, and by an action expert.

Time does not depend on the weights' values, so each token head is made to write a real held-out chunk's ids.
"""

import numpy as np
import torch

import kinelex
from benchmarks.protocol import best_times, print_row, protocol_chunks
from kinelex.models.backbones.pretrained import fetch
from kinelex.models.blueprint import Blueprint
from kinelex.models.layers import Inputs
from kinelex.models.recipes import RECIPES
from kinelex.training.settings import READERS, Settings

CHUNKS = 5


def write(head, context, rows):
    """Each row's ids, through the cache and the grammar, and then decoded."""
    for ids in rows:
        state = [head.decoder.start(context)]

        def logits(previous, position, ids=ids, state=state):
            scores, state[0] = head.decoder.step(state[0], torch.as_tensor(previous), torch.tensor(position))
            return scores.numpy() + 1e6 * (np.arange(scores.shape[1]) == ids[position] - head.tokenizer.first_id)

        head.tokenizer.sample(logits, np.zeros((1, 1)))


@torch.inference_mode()
def main():
    train, held = protocol_chunks("aloha_transfer_cube")
    description, weights = fetch("language", READERS["language"], Settings.layers)
    sizes = {"horizon": 50, "dims": 14, "features": 14, "cameras": 1, "width": 256, "depth": 4}
    blueprint = Blueprint(
        recipe="",
        **sizes,
        sampling_steps=4,
        temperature=1,
        pretrained={"language": description, "vision": {"channels": 384}},
    )
    inputs, results = Inputs(torch.zeros(1, 14), torch.randn(1, 1, 16, 384), ["Pass the cube to the other arm."]), {}
    for label, recipe, name in [
        ("one token a number", "openvla", "openvla"),
        *((f"`{n}`", "openvla", n) for n in ("fast", "cascade")),
        ("`oft`", "oft", None),
        ("`pi0`", "pi0", None),
    ]:
        tokenizer = name and kinelex.fit_tokenizer(name, train, normalize="none")
        backbone, head = RECIPES[recipe].build(blueprint, tokenizer)
        backbone.language.model.load_state_dict(weights)
        context = backbone(inputs)
        if tokenizer is None:
            results[label] = head.sequential_steps(0), best_times(lambda h=head, c=context: h.sample(c))[0]
            continue
        tokens = tokenizer.encode(held)  # chunks at evenly spaced quantiles of length
        picked = tokens.lengths.argsort()[np.linspace(0, len(held), 2 * CHUNKS + 1).astype(int)[1::2]]
        rows = tokens.take(picked[:1] if tokenizer.length else picked).tolist()
        seconds = best_times(lambda h=head, c=context, r=rows: write(h, c, r), rounds=1)[0] / len(rows)
        results[label] = np.mean([len(row) for row in rows]), seconds
    print_row("", "Model steps", "ms", "Times faster", header=True)
    for label, (steps, seconds) in results.items():
        print_row(label, f"{steps:.0f}", f"{1e3 * seconds:.0f}", f"{results['one token a number'][1] / seconds:.1f}")


if __name__ == "__main__":
    main()
