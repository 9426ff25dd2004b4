from pathlib import Path

from setuptools import find_namespace_packages, find_packages, setup

# The examples live at the top level, where people look, and ship inside the package.
EXAMPLES = "rllib_ordinal.tuned_examples"
examples = [EXAMPLES] + [
    f"{EXAMPLES}.{name}" for name in find_namespace_packages("tuned_examples", exclude=["*__"])
]

extras = {
    "plot": ["matplotlib>=3.8"],
    "video": ["imageio[ffmpeg]>=2.34", "pygame>=2.5"],
    "wandb": ["wandb"],
    "onnx": ["onnx>=1.17", "onnxscript>=0.5", "onnxruntime>=1.20"],
    "optuna": ["optuna>=4"],
    "cluster": ["ray[default]"],
    "serve": ["ray[serve]"],
    "box2d": ["box2d>=2.3.10", "pygame>=2.5"],
    "minigrid": ["minigrid>=3"],
    "minatar": ["minatar>=1.0.15"],
    "atari": ["ale-py>=0.11", "opencv-python-headless"],
    "benchmark": ["stable-baselines3>=2.7", "sb3-contrib>=2.7", "sbx-rl>=0.23", "moto[server]>=5"],
}
extras["test"] = ["pytest>=8", "ruff", "mypy", "import-linter", "build"] + [
    requirement
    for extra in (
        "plot",
        "video",
        "onnx",
        "optuna",
        "serve",
        "box2d",
        "minigrid",
        "minatar",
        "atari",
    )
    for requirement in extras[extra]
]

setup(
    name="rllib_ordinal",
    version="0.1.0",
    description="Reinforcement learning from ranked outcomes, as a Ray RLlib plugin",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=find_packages(include=["rllib_ordinal*"]) + examples,
    package_dir={EXAMPLES: "tuned_examples"},
    package_data={"": ["*.yaml", "*.yml", "*.csv", "py.typed"]},
    install_requires=[
        "ray[rllib]==2.61.*",
        "torch>=2.6",
        "gymnasium>=1.2",
        "numpy>=2",
        "array-api-compat>=1.12",
        "numba>=0.61",
        "threadpoolctl>=3.2",
        "filelock",
        "scipy",
        "pyarrow",
        "psutil",
        "pydantic>=2.7",
        "ruamel.yaml>=0.18",
    ],
    extras_require=extras,
    entry_points={"console_scripts": ["rllib = rllib_ordinal.cli.main:main"]},
)
