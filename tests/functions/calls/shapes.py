CALLS = """
np.full_like(x, 2).shape
"""
