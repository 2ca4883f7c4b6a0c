# The demo with no gold answers. Put it on demo, methods/crt_steady and demo_steady, and give --data.train_files.
model:
  grader:
    class_path: crt_lightning.grading.ReferenceVote
    init_args:
      grader:
        class_path: crt_lightning.grading.MathGrader
        init_args: {answer_format: last_number}
      use_logged_reply: true
data: {val_size: 0}
export: {every_n_steps: null}
