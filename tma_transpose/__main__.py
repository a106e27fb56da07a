from tma_transpose.command import app

app(prog_name="tma-transpose")
