apiVersion: v2
name: memplane
description: memplane as a RayService, or one of its benchmarks as a RayJob
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
