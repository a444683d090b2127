"""The decoder from sound's latents to a waveform."""

import warnings

import torch
from einops import rearrange
from torch import Tensor

from visualgen.checkpoint.reader import Checkpoint
from visualgen.errors import CheckpointError, GenerationError
from visualgen.models.weights import load_whole


class SoundDecoder:
    """It runs once for each chunk, so its weights wait on the host, and leave the device to the other models."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        from diffusers import Cosmos3AVAEAudioTokenizer

        assert checkpoint.sound
        with warnings.catch_warnings():  # diffusers' business, and no user's
            warnings.filterwarnings("ignore", "`torch.nn.utils.weight_norm` is deprecated", FutureWarning)
            tokenizer = load_whole(Cosmos3AVAEAudioTokenizer, checkpoint.location.sound_folder(), torch.float32)
        taken = tokenizer.config.vocoder_input_dim
        made = checkpoint.files.transformer["sound_dim"]
        if taken != made:
            raise CheckpointError(f"the sound_tokenizer of {checkpoint.name} takes {taken} channels, not its {made}")
        self.decoder = tokenizer.decoder
        for layer in self.decoder.modules():
            if hasattr(layer, "weight_g"):  # it would keep its normalised weight on the device after each call
                torch.nn.utils.remove_weight_norm(layer)
        self.device = device
        self.sample_rate = checkpoint.sound.sample_rate

    def decode(self, latents: Tensor) -> Tensor:
        """Decode a sound segment's latents to float32 (channels, samples), from -1 to 1."""
        stored = [*self.decoder.named_parameters(), *self.decoder.named_buffers()]
        weights = {name: tensor.to(self.device) for name, tensor in stored}
        tokens = rearrange(latents, "1 c t 1 1 -> 1 c t")
        waveform = torch.func.functional_call(self.decoder, weights, tokens)[0].cpu()
        if not waveform.isfinite().all():
            raise GenerationError("NaN or infinity in the sound, though its latents were finite")
        return waveform.clamp(-1, 1)
