from matplotlib.figure import Figure


def save_pdf(path, text=None):
    """With no text, a picture alone, as a scanner makes it."""
    figure = Figure()
    figure.text(0.1, 0.5, text) if text else figure.figimage([[0, 1], [1, 0]])
    figure.savefig(path, format="pdf")
    return path
