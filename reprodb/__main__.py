from reprodb.cli import main

main(prog_name="reprodb")
