"""Jupyter's own conformance tests, and what they leave out. The kernel must be on JUPYTER_PATH."""

import unittest

import jupyter_kernel_test
import zmq

PATIENCE = 1200
TRAINER = """
let params = Params::new(Precision::F32, 1);
let model = Mlp::new(&[64, 10], params.builder())?;
let trainer = Trainer::builder(&params)
    .data(Loader::new(datasets::digits()?).global_batch(64))
    .optimizer(Sgd::new(0.1))
    .loss(move |batch| cross_entropy(&model.forward(&batch["x"])?, &batch["y"]))
    .build()?;
"""


class Protocol(jupyter_kernel_test.KernelTests):
    kernel_name = "rankbook"
    language_name = "rust"
    file_extension = ".rs"
    code_hello_world = 'println!("hello, world");'
    code_stderr = 'eprintln!("aside");'
    completion_samples = [
        {"text": "world_s", "matches": {"world_size"}},
        {"text": "Vec::<u8>::with_capacity(1).truncat", "matches": {"truncate"}},
        {"text": ":st", "matches": {":status", ":step"}},
    ]
    complete_code_samples = ["1", "let a = 1;", "fn f() {}", ":status"]
    incomplete_code_samples = ["fn f() {", "let a = (1,", 'println!("open']
    invalid_code_samples = ["f(]", ":absent"]
    code_generate_error = 'panic!("oops");'
    code_execute_result = [
        {"code": "6 * 7", "result": "42"},
        {"code": "rank()", "result": "[rank 0] 0\n[rank 1] 1"},
        {"code": "Tensor::ones(2, DType::F32, &device())?", "mime": "text/html"},
    ]
    code_display_data = [
        {"code": r'println!("EVCXR_BEGIN_CONTENT text/html\n<b>x</b>\nEVCXR_END_CONTENT");', "mime": "text/html"},
        {"code": ":step", "mime": "text/html"},
    ]
    code_history_pattern = "6 ? 7*"
    supported_history_operations = ("tail", "range", "search")
    code_inspect_sample = "world_size"

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        assert cls.kc.execute_interactive(TRAINER, timeout=PATIENCE)["content"]["status"] == "ok"

    def execute_helper(self, code, timeout=PATIENCE, **options):
        return super().execute_helper(code, timeout=timeout, **options)

    def ask(self, kind, channel=None, **content):
        message = self.kc.session.msg(kind, content)
        channel = channel or self.kc.shell_channel
        channel.send(message)
        return self.reply_to(message["header"]["msg_id"], channel)

    def reply_to(self, message_id, channel=None):
        while True:
            reply = (channel or self.kc.shell_channel).get_msg(timeout=PATIENCE)
            if reply["parent_header"]["msg_id"] == message_id:
                return reply["content"]

    def wait_for_iopub(self, is_wanted):
        while not is_wanted(message := self.kc.get_iopub_msg(timeout=PATIENCE)):
            pass
        return message

    def test_while_a_cell_trains_it_answers_and_both_kinds_of_interrupt_stop_it(self):
        for interrupt in [self.km.interrupt_kernel, lambda: self.km.signal_kernel(2)]:
            self.flush_channels()
            cell = self.kc.execute("trainer.run(u64::MAX)?;")
            self.wait_for_iopub(lambda message: "steps/s" in str(message["content"]))

            self.assertEqual(self.ask("kernel_info_request")["implementation"], "rankbook")
            self.assertEqual(self.ask("complete_request", code="trai", cursor_pos=4)["matches"], ["trainer"])
            completed = self.ask("complete_request", code="trainer.ru", cursor_pos=10)
            self.assertEqual(completed["matches"], ["run", "run_until"])
            described = self.ask("inspect_request", code="trainer.run(", cursor_pos=12)
            self.assertIn("more steps", described["data"]["text/plain"])
            self.assertEqual(self.ask("is_complete_request", code="{")["indent"], "    ")
            self.assertEqual(self.ask("history_request", hist_access_type="tail", n=1)["history"][0][2][:7], "trainer")

            interrupt()
            self.assertEqual(self.reply_to(cell)["ename"], "Interrupted")
            self.assertEqual(self.ask("execute_request", code="trainer.steps()")["status"], "ok")

    def test_the_cursor_counts_characters_and_commands_are_not_run(self):
        code = ':dep absent-crate\nlet text = "é𝄞"; text.to_upp'
        reply = self.ask("complete_request", code=code + " + 1", cursor_pos=len(code))
        self.assertEqual(reply["matches"], ["to_uppercase"])
        self.assertEqual((reply["cursor_start"], reply["cursor_end"]), (len(code) - 6, len(code)))
        described = self.ask("inspect_request", code="params.checksum()", cursor_pos=9)
        self.assertIn("every name, shape and master bit", described["data"]["text/plain"])

    def test_no_half_written_code_harms_the_kernel(self):
        code = 'use std::{fs, \n// é\nstruct A { a: "b\nlet é = params.get(r#"'
        for cursor in [*range(0, len(code), 3), 999]:
            for kind in ["complete_request", "inspect_request"]:
                self.assertEqual(self.ask(kind, code=code[: cursor + 2], cursor_pos=cursor)["status"], "ok")
        self.assertEqual(self.ask("execute_request", code="params.checksum()?")["status"], "ok")

    def test_a_silent_cell_runs_but_shows_and_counts_nothing(self):
        count = self.ask("execute_request", code="")["execution_count"]
        self.flush_channels()
        reply, output = self.execute_helper('let quiet = 5; println!("x"); quiet', silent=True)
        self.assertEqual((reply["content"]["execution_count"], output), (count, []))

        expressions = {"good": "quiet + 1", "bad": "absent"}
        results = self.ask("execute_request", code="", silent=True, user_expressions=expressions)["user_expressions"]
        self.assertEqual(results["good"], {"status": "ok", "data": {"text/plain": "6"}, "metadata": {}})
        self.assertEqual((results["bad"]["status"], results["bad"]["ename"]), ("error", "CompileError"))

    def test_queued_cells_are_aborted_only_if_the_failed_one_asks(self):
        for stop_on_error, status in [(True, "aborted"), (False, "ok")]:
            self.kc.execute("panic!()", stop_on_error=stop_on_error)
            self.assertEqual(self.reply_to(self.kc.execute("1"))["status"], status)

    def test_what_is_unsupported_gets_its_reply(self):
        self.assertEqual(self.ask("novel_request")["ename"], "Unsupported")
        self.assertEqual(self.ask("debug_request", self.kc.control_channel)["status"], "error")
        self.assertEqual(self.ask("comm_info_request"), {"status": "ok", "comms": {}})
        self.kc.shell_channel.send(self.kc.session.msg("comm_open", {"comm_id": "c", "target_name": "absent"}))
        closed = self.wait_for_iopub(lambda message: message["msg_type"] == "comm_close")
        self.assertEqual(closed["content"]["comm_id"], "c")

    def test_unsigned_and_malformed_messages_are_dropped(self):
        session = self.kc.session
        delimiter, signature, *parts = session.serialize(session.msg("execute_request", {"code": "let bad = 1;"}))

        def signed(index, replacement):
            changed = [*parts[:index], replacement, *parts[index + 1 :]]
            return [delimiter, session.sign(changed), *changed]

        with self.km.connect_shell() as socket:
            for frames in [
                [b"noise"],
                [delimiter],
                [delimiter, b"", *parts],
                [delimiter, signature[::-1], *parts],
                [delimiter, b"not hex", *parts],
                [delimiter, signature, *parts[:2]],
                signed(0, b"{}"),
                signed(0, b"\xff"),
                signed(2, b"[]"),
                signed(3, b'{"code": 1}'),
                signed(3, b'{"code": "let bad = 1;"'),
            ]:
                socket.send_multipart(frames)
            session.send(socket, "kernel_info_request", {})
            self.assertEqual(session.recv(socket, mode=0)[1]["msg_type"], "kernel_info_reply")
        self.assertEqual(self.ask("execute_request", code="bad")["ename"], "CompileError")

    def test_the_heartbeat_is_an_echo(self):
        with zmq.Context() as context, context.socket(zmq.REQ) as socket:
            socket.connect(f"tcp://{self.km.ip}:{self.km.hb_port}")
            socket.send(b"these bytes")
            self.assertEqual(socket.recv(), b"these bytes")

    def test_z_a_restart_in_mid_training_ends_the_kernel_in_good_order(self):
        process = self.km.provisioner.process
        self.flush_channels()
        self.kc.execute("trainer.run(u64::MAX)?;")
        self.wait_for_iopub(lambda message: "steps/s" in str(message["content"]))

        self.km.shutdown_wait_time = 60
        self.km.restart_kernel()

        self.assertEqual(process.returncode, 0)
        self.kc.wait_for_ready(PATIENCE)
        self.assertEqual(self.ask("execute_request", code="trainer")["ename"], "CompileError")
        self.assertEqual(self.ask("execute_request", code="1")["execution_count"], 2)


if __name__ == "__main__":
    unittest.main()
