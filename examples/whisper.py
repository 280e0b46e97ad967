"""Teach Whisper to name the notes that it hears. The lens shows its two towers side by side.

python examples/whisper.py && tensorboard --logdir runs
"""

import argparse

import numpy as np
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

from trl_lens import TrainingMonitor

NOTES = {"low": 220.0, "middle": 440.0, "high": 880.0}
SAMPLING_RATE = 16_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    processor = WhisperProcessor.from_pretrained(arguments.model, language="en", task="transcribe")
    half_a_second = np.arange(SAMPLING_RATE // 2) / SAMPLING_RATE
    data = []
    for tune in np.random.default_rng(0).choice(list(NOTES), size=(32, 4)):
        sound = np.concatenate([np.sin(2 * np.pi * NOTES[note] * half_a_second) for note in tune])
        heard = processor.feature_extractor(sound, sampling_rate=SAMPLING_RATE)
        # The model puts the first token back itself.
        labels = processor.tokenizer(" " + " ".join(tune)).input_ids[1:]
        data.append({"input_features": heard.input_features[0], "labels": labels})

    settings = Seq2SeqTrainingArguments(
        "runs/whisper",
        max_steps=arguments.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        logging_steps=5,
        save_strategy="no",
        report_to="tensorboard",
    )
    Seq2SeqTrainer(
        WhisperForConditionalGeneration.from_pretrained(arguments.model),
        settings,
        train_dataset=data,
        callbacks=[TrainingMonitor(sample_every=5)],
    ).train()


if __name__ == "__main__":
    main()
