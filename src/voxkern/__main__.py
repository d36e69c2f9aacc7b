from voxkern.cli import app

if __name__ == "__main__":
    app(prog_name="voxkern")
