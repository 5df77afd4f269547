"""The serving audit's client, with all of an engine's ranks on the first GPU. NCCL refuses that, so they use Gloo.

Run as `python -m support.gloo_client`. It also logs how many drafts were accepted.
"""

import os
from unittest import mock

from kernelproof.judge.audits.serving import client, sglang_server, vllm_server

ANSWER_STEPS = 12  # so that a chain of seven drafts fits after the first few tokens
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",  # the other servers are starting meanwhile
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
ACCEPTED = "drafts accepted:"
run_audited_scheduler = sglang_server.run_scheduler


def run_scheduler(*arguments, **options):
    from sglang.srt.distributed import bootstrap
    from sglang.srt.distributed.device_communicators import pynccl

    bootstrap._resolve_backend = lambda **_: "gloo"
    with mock.patch.object(pynccl, "PyNcclCommunicator", return_value=None):
        run_audited_scheduler(*arguments, **options)


class SglangServer(sglang_server.SglangServer):
    def __init__(self, job):
        from sglang.srt.entrypoints import engine

        engine.compute_local_gpu_id = lambda *_, **__: 0
        sglang_server.run_scheduler = run_scheduler
        super().__init__(job)
        generate = self.engine.generate

        def generate_and_log(**request):
            answers = generate(**request)
            print(ACCEPTED, sum(answer["meta_info"].get("spec_num_correct_drafts", 0) for answer in answers))
            return answers

        self.engine.generate = generate_and_log


class VllmServer(vllm_server.VllmServer):
    def __init__(self, job):
        vllm_server.WORKER_EXTENSION = "support.gloo_worker.AuditedWorker"
        super().__init__(job.model_copy(update={"options": job.options | {"disable_log_stats": False}}))

    def generate(self, *request):
        answers = super().generate(*request)
        counters = [own for own in self.engine.get_metrics() if own.name == "vllm:spec_decode_num_accepted_tokens"]
        print(ACCEPTED, sum(counter.value for counter in counters))
        return answers


def main():
    os.environ.update(ENVIRONMENT)
    client.SERVERS, client.ANSWER_STEPS = {"sglang": SglangServer, "vllm": VllmServer}, ANSWER_STEPS
    client.main(client.job_of_this_process())


if __name__ == "__main__":
    main()
