from tools.prove.simulator import PowerLoss, Simulator, crashes  # noqa: F401
