"""Look at a model in the browser."""

from arguments.command import CommandParser, run_command


def main(argv: list[str] | None = None) -> None:
    from arguments import DeviceParams
    from evaluation.model_source import add_source_flags, choose_device, find_source
    from evaluation.viewing import view
    from gaussian_renderer.viewers import require_page

    parser = CommandParser(description=__doc__)
    add = parser.add_argument
    add("--ip", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add("--port", "--viewer_port", type=int, default=8080, help="default: 8080, or the next free")
    add_source_flags(parser)
    DeviceParams(parser)
    args = parser.parse_args(argv)
    require_page()
    view(find_source(args), choose_device(args), args.ip, args.port)


if __name__ == "__main__":
    run_command(main)
