"""A KV connector that saves the draft layer's cache at the moment when a real one would start its stores."""

from pathlib import Path

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA


class Recorder(KVConnectorBase_V1, SupportsHMA):
    def register_kv_caches(self, kv_caches):
        (self._cache,) = (cache for name, cache in kv_caches.items() if name.startswith("mtp."))

    def start_load_kv(self, forward_context, **kwargs):
        self._ran_model = "num_tokens" in kwargs

    def wait_for_save(self):
        path = Path(self._kv_transfer_config.kv_connector_extra_config["path"])
        if self._ran_model and path.exists():  # The test makes the file when it wants a record.
            torch.save(self._cache.clone(), path)

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, *args, **kwargs):
        pass

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def update_state_after_alloc(self, *args, **kwargs):
        pass

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None
