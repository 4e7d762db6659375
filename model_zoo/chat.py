"""Ask a small language model a question. An ordinary transformers program: nothing in it knows of flowcompat.

porttool run -m model_zoo.chat "Why is the sky blue?"
"""

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer


@click.command()
@click.argument("question", default="Why is the sky blue? Answer in one sentence.")
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub name or a folder.")
@click.option("--max-tokens", type=click.IntRange(1), default=120, show_default=True)
def chat(question: str, name: str, max_tokens: int) -> None:
    """Print a chat model's answer to QUESTION as it comes."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot load the model {name}: {error}") from error
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**inputs.to(model.device), max_new_tokens=max_tokens, do_sample=False, streamer=streamer)


if __name__ == "__main__":
    chat()
