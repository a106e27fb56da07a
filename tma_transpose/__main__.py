from tma_transpose.frontends.command import app

app(prog_name="tma-transpose")
