"""One Push-T chunk on one thread, against a plain diffusion U-Net with 10 DDIM steps in the same run time."""

import tempfile

import onnxruntime
import torch
from torch import nn

import kinelex
from benchmarks.control import trained
from benchmarks.protocol import best_times, print_row

CONDITION = 128 + 10  # the step's embedding, and two observations


class Block(nn.Module):
    """Two convolutions, with a scale and bias from the condition between them."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = (convolve(size, outputs) for size in (inputs, outputs))
        self.film = nn.Sequential(nn.Mish(), nn.Linear(CONDITION, 2 * outputs))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv1d(inputs, outputs, 1)

    def forward(self, x, condition):
        scale, bias = self.film(condition)[..., None].chunk(2, 1)
        return self.second(self.first(x) * scale + bias) + self.skip(x)


def convolve(inputs, outputs):
    return nn.Sequential(nn.Conv1d(inputs, outputs, 5, padding=2), nn.GroupNorm(8, outputs), nn.Mish())


class UNet(nn.Module):
    """Diffusion Policy's layout, with 64, 128 and 256 channels."""

    def __init__(self):
        super().__init__()
        self.step = nn.Sequential(nn.Linear(128, 512), nn.Mish(), nn.Linear(512, 128))
        pairs = [(2, 64), (64, 128), (128, 256), (256, 256), (512, 128), (256, 64)]
        self.stages = nn.ModuleList(nn.ModuleList([Block(a, b), Block(b, b)]) for a, b in pairs)
        down, up = [nn.Conv1d(c, c, 3, 2, 1) for c in (64, 128)], [nn.ConvTranspose1d(c, c, 4, 2, 1) for c in (128, 64)]
        self.resizes = nn.ModuleList([*down, nn.Identity(), nn.Identity(), *up])
        self.out = nn.Sequential(convolve(64, 64), nn.Conv1d(64, 2, 1))

    def forward(self, x, step, observation):
        condition, skips = (
            torch.cat([self.step(torch.sin(step * torch.logspace(0, -4, 128))[None]), observation], 1),
            [],
        )
        for i, (blocks, resize) in enumerate(zip(self.stages, self.resizes, strict=True)):
            x = torch.cat([x, skips.pop()], 1) if i > 3 else x
            for block in blocks:
                x = block(x, condition)
            skips += [x] * (i < 3)
            x = resize(x)
        return self.out(x)


class Sampler(nn.Module):
    """Noise and two observations to a chunk."""

    def __init__(self):
        super().__init__()
        self.network = UNet()

    def forward(self, x, observation):
        kept = torch.linspace(0.05, 1, 11)
        for step in range(10):
            noise = self.network(x, 100 - 10 * step, observation)
            clean = ((x - (1 - kept[step]).sqrt() * noise) / kept[step].sqrt()).clamp(-1, 1)
            x = kept[step + 1].sqrt() * clean + (1 - kept[step + 1]).sqrt() * noise
        return x


def exported_session(sampler, inputs):
    program = torch.onnx.export(sampler, inputs, input_names=["noise", "observation"], dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options, ["CPUExecutionProvider"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    peer, policy = Sampler().eval(), trained("pusht", "flow")
    with tempfile.TemporaryDirectory() as folder:
        exported = kinelex.export_policy(policy, folder)
    inputs, observation = (torch.randn(1, 2, 16), torch.zeros(1, 10)), policy.example_observation()
    session, feed = exported_session(peer, inputs), {"noise": inputs[0].numpy(), "observation": inputs[1].numpy()}
    pairs = {
        "PyTorch": (torch.inference_mode()(lambda: peer(*inputs)), lambda: policy.infer(observation)),
        "ONNX Runtime": (lambda: session.run(None, feed), lambda: exported.infer(observation)),
    }
    size = sum(map(torch.numel, peer.parameters())) / 1e6
    print_row("Run time", f"U-Net ({size:.2f}M parameters), ms", "`flow`, ms", "Times faster", header=True)
    for label, jobs in pairs.items():
        theirs, ours = best_times(*jobs, calls=20)
        print_row(label, f"{1e3 * theirs:.3g}", f"{1e3 * ours:.3g}", f"{theirs / ours:.0f}")
