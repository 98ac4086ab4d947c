"""A notebook widget that shows how sampling parameters change a next-token distribution."""

import io
from typing import Any

from matplotlib.figure import Figure

from rage.backend.buckets import pad_left
from rage.backend.mesh import to_host
from rage.evaluation.plots import plot_distribution
from rage.text.language_model import LanguageModel


def explore(lm: LanguageModel, prompt: str) -> Any:
    """Create a notebook widget that plots the next-token distribution, with sliders for temperature, top-k and top-p.

    Args:
        lm: The model. It runs once, on `prompt`.
        prompt: The text that precedes the token.

    Returns:
        An `ipywidgets.VBox`. ipywidgets must be installed.
    """
    import ipywidgets

    model_output = lm.model.prefill(*pad_left([lm.encode_prompt(prompt)]), 1)[0]
    logits = to_host(model_output.logits)[0]
    image = ipywidgets.Image(width=700)
    sliders = {
        "temperature": ipywidgets.FloatSlider(1.0, min=0, max=2, step=0.05),
        "k": ipywidgets.IntSlider(5, min=1, max=50),
        "p": ipywidgets.FloatSlider(0.9, min=0, max=1, step=0.01),
    }

    def update_image(_change_event: Any = None) -> None:
        figure = Figure(figsize=(7, 3.5), layout="constrained")
        sampling_parameters = {name: slider.value for name, slider in sliders.items()}
        plot_distribution(logits, lm.tokenizer.label, figure.subplots(), **sampling_parameters)
        png_buffer = io.BytesIO()
        figure.savefig(png_buffer, format="png")
        image.value = png_buffer.getvalue()

    for name, slider in sliders.items():
        slider.description = name
        slider.style.description_width = "7em"
        slider.continuous_update = False
        slider.observe(update_image, "value")
    update_image()
    return ipywidgets.VBox([*sliders.values(), image])
