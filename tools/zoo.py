"""usage: keras-nodules zoo

Lists the trained models with their sizes and validation metrics.
"""

from absl import flags

from keras_nodules import cli, zoo

FLAGS = flags.FlagValues()


def main(arguments: list[str]) -> int:
    """Prints the table of models, and returns the exit status. `arguments` must be empty."""
    cli.reject_arguments(arguments)
    rows = [("name", "task", "parameters", "width", "MB", "on validation data (95% interval)")]
    cards = {name: zoo.card(name) for name in zoo.names()}
    for name, card in cards.items():
        megabytes = sum(path.stat().st_size for path in zoo.get_model_directory(name).rglob("*.*")) / 1e6
        width = "" if card.members else f"{card.model_args.get('width', 1):.3g}"
        tasks = ", ".join(card.tasks)
        rows.append((name, tasks, f"{card.parameters:,}", width, f"{megabytes:.1f}", card.format_metrics()))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map("{:{}{}}".format, row, "<<>>><", widths)).rstrip())
    print("\nThe models were selected on that same data, so these are estimates, not LUNA16 results.")
    for labels in sorted({card.labels for card in cards.values() if card.labels}):
        print(f"Malignancy is {labels}.")
    return cli.EXIT_OK


if __name__ == "__main__":
    cli.run_script()
