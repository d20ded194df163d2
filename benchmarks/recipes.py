"""Train and time every recipe on `obstacle-vision`, on a GPU if there is one: `python -m benchmarks.recipes`.

Each policy is saved, and must give the same chunk on the CPU. The pretrained models are untrained stand-ins of the
default ones' sizes, so that nothing is downloaded.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers
from cyclopts import App
from tokenizers import Tokenizer, models, pre_tokenizers

import kinelex
from benchmarks.protocol import print_row
from kinelex.data.obstacle import PROMPTS, Obstacle
from kinelex.models.recipes import RECIPES

LANGUAGE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
ENCODER = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
app = App()


def stand_ins(root, reader):
    """The options that name untrained models, saved under `root`."""
    known = sorted({word for prompt in PROMPTS.values() for word in prompt.split()})
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["[UNK]", *known, *map(str, range(2000))])}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    text = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    configs = {
        "language": transformers.LlamaConfig(vocab_size=len(text), num_hidden_layers=8, **LANGUAGE),
        "text": transformers.BertConfig(vocab_size=len(text), num_hidden_layers=6, **ENCODER),
    }
    kind = transformers.AutoModelForCausalLM if reader == "language" else transformers.AutoModel
    kind.from_config(configs[reader]).save_pretrained(root / "reader")
    text.save_pretrained(root / "reader")
    transformers.Dinov2Model(transformers.Dinov2Config(**ENCODER)).save_pretrained(root / "vision")
    colours = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (root / "vision/preprocessor_config.json").write_text(json.dumps(colours))
    return {"backbone": str(root / "reader"), "vision": str(root / "vision")}


@app.default
def table(*recipes: str, steps: int = 300):
    data = Obstacle(fps=5, instructed=True).demonstrations(100)
    print_row("Recipe", "Device", "Steps a second", "Error ratio", "A chunk, ms", "Gap to the CPU, m", header=True)
    for recipe in recipes or RECIPES:
        with TemporaryDirectory() as folder:
            reader, out = RECIPES[recipe].reader, Path(folder, "policy")
            options = stand_ins(Path(folder), reader) if reader else {}
            policy = kinelex.train(data, recipe, out=out, steps=steps, **options)
            observation = policy.example_observation() | {"seed": 0}
            on_cpu = kinelex.load_policy(out, device="cpu").infer(observation)["actions"]
            gap = abs(policy.infer(observation)["actions"] - on_cpu).max()
        run, milliseconds = policy.facts.training, kinelex.profile(policy, 1).median_ms
        figures = f"{run.steps / run.seconds:.0f}", f"{policy.facts.error_ratio:.2f}", f"{milliseconds:.1f}"
        print_row(f"`{recipe}`", policy.backend.device.type, *figures, f"{gap:.0e}")


if __name__ == "__main__":
    app()
