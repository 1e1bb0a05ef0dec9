CALLS = """
np.dot(x, v)
"""
