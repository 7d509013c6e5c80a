"""Using a trained agent: acting, agent files, evaluation, ONNX export and video."""
